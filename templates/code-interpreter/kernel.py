"""Runs pieces of code in one namespace, as a notebook does: python3 -u -c SOURCE MARKER [CHARTS].

Each line of standard input is a JSON object with "code", and perhaps "env" and a limit in "seconds".
Among all that the code prints come events: the marker, a JSON object and a newline. The last for each
piece has the type "end".

With the path of charts.py, results and errors are events of E2B's API, and "end" goes to both streams.
Without it they are printed, but for images, and there is only standard output.
"""

# Running whatever it is given, and surviving it, is the point.
# ruff: noqa: BLE001

from __future__ import annotations

import ast
import base64
import builtins
import contextlib
import importlib.util
import inspect
import io
import json
import linecache
import os
import re
import runpy
import signal
import subprocess
import sys
import traceback
import types
from collections.abc import Iterator
from typing import Any

MARKER = sys.argv[1]
CHARTS = sys.argv[2] if len(sys.argv) > 2 else None
IMAGES = ("png", "jpeg")
FORMS = (*IMAGES, "html", "markdown", "svg", "latex", "javascript", "pdf", "json")

# The code may read, close or redirect its standard streams without harm to these.
requests, out, err = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb"), os.fdopen(os.dup(2), "wb")


class TimeLimit(BaseException):
    """Interrupts code that has run for too long. `except Exception` does not catch it."""


def emit(kind: str, to: io.BufferedWriter = out, **fields: object) -> None:
    to.write(f"{MARKER}{json.dumps({'type': kind, **fields})}\n".encode())
    to.flush()


def forms_of(value: Any) -> dict[str, Any]:
    """Returns the ways in which a value can be shown, by the conventions of Jupyter."""
    forms: dict[str, Any] = {}
    for form in FORMS if CHARTS else IMAGES:
        with contextlib.suppress(Exception):  # most values have no such method
            content = getattr(value, f"_repr_{form}_")()
            content = content[0] if isinstance(content, tuple) else content
            if isinstance(content, bytes):
                forms[form] = base64.b64encode(content).decode()
            elif isinstance(content, (str, dict, list)):
                forms[form] = json.loads(json.dumps(content, allow_nan=False))

    if is_a(value, "matplotlib.figure", "Figure"):
        image = io.BytesIO()
        value.savefig(image, format="png", bbox_inches="tight")
        forms["png"] = base64.b64encode(image.getvalue()).decode()
        if "matplotlib.pyplot" in sys.modules:
            sys.modules["matplotlib.pyplot"].close(value)
        if CHARTS:
            with contextlib.suppress(Exception):  # the image stands without it
                forms["chart"] = runpy.run_path(CHARTS)["chart_of"](value)
    elif CHARTS and is_a(value, "pandas", "DataFrame"):
        table = json.loads(value.to_json(orient="split", date_format="iso", default_handler=str))
        forms["data"] = {str(name): [row[i] for row in table["data"]] for i, name in enumerate(table["columns"])}
    elif CHARTS and isinstance(value, (dict, list)):
        with contextlib.suppress(TypeError, ValueError):
            forms["json"] = json.loads(json.dumps(value, allow_nan=False))
    return forms


def is_a(value: object, module: str, name: str) -> bool:
    """Tests a value's class without importing its module."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def show(value: object, is_main: bool) -> None:
    forms = forms_of(value)
    if CHARTS:
        emit("result", is_main_result=is_main, text=value if isinstance(value, str) else repr(value), **forms)
    elif forms:
        emit("result", **forms)
    else:
        print(repr(value))


def display(*values: object) -> None:
    for value in values:
        show(value, is_main=False)


def show_figures(*_: object, **__: object) -> None:
    """Displays and closes the figures that pyplot has open."""
    pyplot = sys.modules.get("matplotlib.pyplot")
    if pyplot:
        try:
            display(*map(pyplot.figure, pyplot.get_fignums()))
        finally:
            pyplot.close("all")


class PyplotHook:
    """Replaces pyplot's show() when that is imported."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "matplotlib.pyplot":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module

        def exec_module(module: Any) -> None:
            load(module)
            module.show = show_figures

        spec.loader.exec_module = exec_module
        return spec


def shell(command: str) -> None:
    subprocess.run(command, shell=True, check=False)


def parse(code: str, name: str) -> ast.Module:
    """Also takes the lines of a notebook that start with !, %pip or %matplotlib."""
    try:
        return ast.parse(code, name)
    except SyntaxError:
        code = re.sub(r"(?m)^([ \t]*)(?:!|%(?=pip ))(.+)", lambda m: f"{m[1]}__shell__({m[2]!r})", code)
        code = re.sub(r"(?m)^%matplotlib\b.*", "", code)
    return ast.parse(code, name)


def evaluate(tree: ast.Module | ast.Expression, name: str, scope: dict[str, Any]) -> Any:
    mode = "exec" if isinstance(tree, ast.Module) else "eval"
    compiled = compile(tree, name, mode, getattr(ast, "PyCF_ALLOW_TOP_LEVEL_AWAIT", 0), dont_inherit=True)
    value = eval(compiled, scope)
    if not compiled.co_flags & inspect.CO_COROUTINE:
        return value
    if "__loop__" not in scope:  # tasks and connections outlast a piece of code
        scope["__loop__"] = importlib.import_module("asyncio").new_event_loop()
    task = scope["__loop__"].create_task(value)
    try:
        return scope["__loop__"].run_until_complete(task)
    finally:
        task.cancel()


def execute(code: str, name: str, scope: dict[str, Any]) -> None:
    """Runs code, and shows its figures and the value of its last statement if that is an expression."""
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree = parse(code, name)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        evaluate(tree, name, scope)
        value = evaluate(ast.Expression(last.value), name, scope) if isinstance(last, ast.Expr) else None
        if value is not None:
            scope["_"] = value
            show(value, is_main=True)
    finally:
        show_figures()


def report(error: BaseException) -> None:
    """Gives a traceback without this program's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    first = next((i for i, frame in enumerate(summary.stack) if frame.filename.startswith("<call ")), len(summary.stack))
    summary.stack[:] = [frame for frame in summary.stack[first:] if frame.filename != "<string>"]
    text = "".join(summary.format())
    if CHARTS:
        emit("error", name=type(error).__name__, value=str(summary), traceback=text)
    else:
        out.write(text.encode(errors="replace"))


@contextlib.contextmanager
def variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


def time_is_up(*_: object) -> None:
    raise TimeLimit("the code ran past its timeout_seconds; variables are kept")


@contextlib.contextmanager
def interruptible(seconds: float) -> Iterator[None]:
    signal.signal(signal.SIGALRM, time_is_up)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGINT, lambda *_: None)


def main() -> None:
    del sys.argv[1:]
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if not CHARTS:
        os.dup2(1, 2)
    sys.meta_path.insert(0, PyplotHook())
    vars(builtins).update(display=display, __shell__=shell)
    module = sys.modules["__main__"] = types.ModuleType("__main__")  # where pickle looks for classes
    pid = os.getpid()

    for number, line in enumerate(requests, 1):
        request, failed = json.loads(line), False
        try:
            with variables(request.get("env", {})), interruptible(request.get("seconds", 0)):
                execute(request["code"], f"<call {number}>", vars(module))
        except BaseException as error:
            report(error)
            failed = True
        if os.getpid() != pid:  # the code forked
            out.flush()
            os._exit(failed)
        emit("end", failed=failed)
        if CHARTS:
            emit("end", err)


main()
