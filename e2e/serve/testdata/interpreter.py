"""The code interpreter: its languages, contexts, results and charts."""

# mypy: disable-error-code="import-not-found"

import base64
from collections.abc import Callable
from typing import Any

from e2b_code_interpreter import Sandbox

sandbox = Sandbox.create(timeout=3600, envs={"A": "sandbox", "LONG": "x" * 50_000})


def run(code: str, **options: Any) -> Any:
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error
    return execution


def printed(code: str, **options: Any) -> str:
    return "".join(run(code, **options).logs.stdout)


def refused(words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except Exception as error:  # noqa: BLE001
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {words!r}")


def language(name: str, keep: str, show: str, env: str, warn: str, fail: str, spin: str, wait: str, die: str) -> None:
    """Takes code that keeps 42, prints it, prints $A, warns of an é, and so on."""
    run(keep, language=name)
    assert printed(env, language=name, envs={"A": "it's $mine"}) == "it's $mine\n"
    assert printed(env, language=name) == "sandbox\n"
    assert run(warn, language=name).logs.stderr == ["é\n"]
    assert sandbox.run_code(fail, language=name).error.name in ("ZeroDivisionError", "TypeError", "ExitStatus")
    for code in (spin, wait):
        refused("timed out", lambda code=code: sandbox.run_code(code, language=name, timeout=2))  # type: ignore[misc]
        assert printed(show, language=name) == "42\n", name
    assert sandbox.run_code(die, language=name).error.name == "UnexpectedEndOfExecution"
    assert printed(env, language=name) == "sandbox\n"


language(
    "python", "x = 42", "print(x)", "import os; print(os.environ['A'])", "import os; n = os.write(2, 'é\\n'.encode())",
    "1 / 0", "while True: pass", "import asyncio; await asyncio.sleep(999)", "import os; os._exit(1)",
)  # fmt: skip
language(
    "js", "const x = await Promise.resolve(42)", "console.log(x)", "console.log(process.env.A)", "console.error('é')",
    "null.a", "for (;;) {}", "await new Promise(() => {})", "process.exit(1)",
)  # fmt: skip
language("bash", "declare x=42", "echo $x", "sh -c 'echo $A'", "echo é >&2", "false", "while :; do :; done", "sleep 999; x=0", "exit 1")
refused("not supported", lambda: sandbox.run_code("1", language="r"))

assert printed("echo $(id -un) $PWD", language="bash") == "user /home/user\n"
run("x = 1")
context = sandbox.create_code_context(cwd="/tmp")
assert run("import os; x = 2; os.getcwd(), len(os.environ['LONG'])", context=context).text == "('/tmp', 50000)"
assert (run("x").text, run("x", context=context).execution_count) == ("1", 2)
assert context.id in [c.id for c in sandbox.list_code_contexts()]
sandbox.restart_code_context(context)
error = sandbox.run_code("x", context=context).error
assert error.name == "NameError" and "<call 1>" in error.traceback and "<string>" not in error.traceback, error
sandbox.remove_code_context(context)
refused("no context", lambda: sandbox.run_code("1", context=context))
refused("/missing", lambda: sandbox.create_code_context(cwd="/missing"))

assert printed("print('é' * 1_000_000)") == "é" * 1_000_000 + "\n"
assert run("{'a': [1]}").results[0].json == run("({a: [1]})", language="js").results[0].json == {"a": [1]}
assert run("let y = 1", language="js").results == [] and run("let y = 2; y", language="js").text == "2"
shown, frame = run("import pandas; display('first'); pandas.DataFrame({'a': [1, None]})").results
assert (shown.text, shown.is_main_result, frame.is_main_result) == ("first", False, True)
assert frame.data == {"a": [1, None]} and "<table" in frame.html


def chart(code: str) -> Any:
    (result,) = run(f"import datetime, matplotlib.pyplot as plt\n{code}\nplt.show()").results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    return result.chart


line = chart("plt.plot([datetime.date(2030, 1, d) for d in (1, 2)], [3, 4], label='L'); plt.title('T'); plt.ylabel('Speed (m/s)')")
assert (line.type, line.title, line.y_unit, line.x_scale, line.elements[0].label) == ("line", "T", "m/s", "datetime", "L")
assert line.elements[0].points[1] == ("2030-01-02T00:00:00+00:00", 4)
assert chart("plt.scatter(['a', 'b'], [1, 2])").elements[0].points == [("a", 1), ("b", 2)]
for draw in ("bar", "barh"):
    bars = chart(f"plt.{draw}(['a', 'b'], [1, 2], label='G')").elements
    assert [(bar.label, bar.group, bar.value) for bar in bars] == [("a", "G", 1), ("b", "G", 2)]
assert [(p.label, p.angle) for p in chart("plt.pie([1, 3], labels=['a', 'b'])").elements] == [("a", 90), ("b", 270)]
for filled in (False, True):
    (box,) = chart(f"plt.boxplot([[1, 2, 3, 4, 50]], tick_labels=['B'], patch_artist={filled})").elements
    assert (box.label, box.min, box.first_quartile, box.median, box.third_quartile, box.max, box.outliers) == ("B", 1, 2, 3, 4, 4, [50])
assert [c.type for c in chart("_, (a, b) = plt.subplots(2); a.plot([1, 2]); b.imshow([[1]])").elements] == ["line", "unknown"]
assert len(run("plt.plot([1]); plt.show(); _ = plt.plot([2])").results) == 2
