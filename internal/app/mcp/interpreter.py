"""Runs pieces of code in one namespace, as a notebook does.

Each line of standard input is a JSON object with the code and its time limit. All that the
code prints goes to standard output, followed by the marker in argv[1] and "0", or "1" if it raised.
"""

# Running whatever it is given, and surviving it, is the point.
# ruff: noqa: S102, BLE001

import ast
import json
import linecache
import os
import signal
import sys
import traceback
import types
from typing import Any


class TimeLimit(BaseException):
    """Interrupts code that has run for too long. `except Exception` does not catch it."""


def interrupt(*_: object) -> None:
    raise TimeLimit("the code ran past its timeout_seconds; variables are kept")


def execute(code: str, name: str, scope: "dict[str, Any]") -> None:
    """Runs code, and prints the value of its last statement if that is an expression."""
    linecache.cache[name] = (len(code), None, code.splitlines(True), name)
    tree = compile(code, name, "exec", ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.Module)
    last = (
        [tree.body.pop()] if tree.body and isinstance(tree.body[-1], ast.Expr) else []
    )
    exec(compile(tree, name, "exec"), scope)
    if last:
        exec(compile(ast.Interactive(last), name, "single"), scope)


def report(error: BaseException) -> None:
    """Prints a traceback without this program's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame for frame in summary.stack if frame.filename != "<string>"
    ]
    os.write(2, "".join(summary.format()).encode(errors="replace"))


def main() -> None:
    marker = sys.argv.pop()
    # The code may read, close or redirect its standard streams without harm to these.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(1, 2)
    module = sys.modules["__main__"] = types.ModuleType(
        "__main__"
    )  # where pickle looks for classes
    pid = os.getpid()

    for number, line in enumerate(requests, 1):
        request, status = json.loads(line), "0"
        signal.signal(signal.SIGALRM, interrupt)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, request["seconds"])
                execute(request["code"], f"<call {number}>", vars(module))
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        except BaseException as error:
            report(error)
            status = "1"
        if os.getpid() != pid:  # the code forked
            os._exit(int(status))
        os.write(replies, (marker + status).encode())


main()
