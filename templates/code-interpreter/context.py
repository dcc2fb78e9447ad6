"""Contexts: interpreters that keep their state from one piece of code to the next."""

import codecs
import contextlib
import json
import os
import queue
import secrets
import shlex
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

Event = dict[str, Any]
Env = dict[str, str]

HERE = Path(__file__).parent
LANGUAGES = {"python": "python", "javascript": "javascript", "js": "javascript", "bash": "bash"}

POLL_SECONDS = 0.1
# How long interrupted code has to stop, before its interpreter is killed.
GRACE_SECONDS = 10


def command_for(language: str, marker: str) -> list[str]:
    if language == "python":  # with -c, imports start at the working directory
        return [sys.executable, "-u", "-c", (HERE / "kernel.py").read_text(), marker, str(HERE / "charts.py")]
    return ["node", str(HERE / "kernel.js"), marker] if language == "javascript" else ["bash", str(HERE / "kernel.sh"), marker]


def request_for(language: str, code: str, env: Env) -> bytes:
    if language != "bash":
        return json.dumps({"code": code, "env": env}).encode() + b"\n"
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in env.items())
    return f"{assignments} source <(builtin printf %s {shlex.quote(code)})\0".encode(errors="replace")


def events_in(stream: IO[bytes], name: str, marker: bytes) -> Iterator[Event]:
    """Splits one of a kernel's streams into its events and the text between them."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pending, in_event = bytearray(), False
    while chunk := os.read(stream.fileno(), 1 << 16):
        pending += chunk
        if in_event and b"\n" not in chunk:
            continue
        while True:
            before, found, pending = pending.partition(b"\n" if in_event else marker)
            if not found:  # the end may be the start of a marker
                held = len(before) if in_event else max(n for n in range(len(marker)) if before.endswith(marker[:n]))
                before, pending = before[: len(before) - held], before[len(before) - held :]
            if in_event and found:
                with contextlib.suppress(ValueError):  # another process may have written into the middle of it
                    yield json.loads(before)
            elif text := decoder.decode(before):
                yield {"type": name, "text": text, "timestamp": time.time_ns()}
            if not found:
                break
            in_event = not in_event


class Kernel:
    """A running interpreter. What it prints between pieces of code is dropped."""

    def __init__(self, language: str, cwd: str, env: Env) -> None:
        marker = "\x1e" + secrets.token_hex(16)
        self.process = subprocess.Popen(
            command_for(language, marker),
            cwd=cwd,
            env=os.environ | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.events: queue.Queue[Event] = queue.Queue(64)
        self.busy = False
        self.count = 0
        for stream, name in ((self.process.stdout, "stdout"), (self.process.stderr, "stderr")):
            threading.Thread(target=self.read, args=(stream, name, marker.encode()), daemon=True).start()

    def read(self, stream: IO[bytes], name: str, marker: bytes) -> None:
        with stream:
            for event in events_in(stream, name, marker):
                if self.busy:
                    self.events.put(event)

    def signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.wait()

    def run(self, request: bytes, is_abandoned: Callable[[], bool]) -> Iterator[Event | None]:
        """Yields a piece of code's events, and None while there are none. It interrupts code that is abandoned."""
        assert self.process.stdin
        self.busy, self.count = True, self.count + 1
        yield {"type": "number_of_executions", "execution_count": self.count}
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.write(request)
            self.process.stdin.flush()
        open_streams, kill_at = 2, None
        while open_streams:
            if kill_at is None and is_abandoned():
                self.signal(signal.SIGINT)
                kill_at = time.monotonic() + GRACE_SECONDS
            elif kill_at is not None and time.monotonic() > kill_at:
                self.kill()
            try:
                event = self.events.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if self.process.poll() is not None:
                    reason = f"the interpreter ended with status {self.process.returncode}, and its variables are gone"
                    yield {"type": "error", "name": "UnexpectedEndOfExecution", "value": reason, "traceback": ""}
                    break
                yield None
                continue
            if event["type"] == "end":
                open_streams -= 1
            else:
                yield event
        self.busy = False


class Context:
    """Runs one piece of code at a time, in a kernel that it starts again if that has ended."""

    def __init__(self, language: str, cwd: str, env: Env) -> None:
        self.id, self.language, self.cwd = str(uuid.uuid4()), language, cwd
        self.turn = threading.Lock()
        self.kernel = Kernel(language, cwd, env)

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def run(self, code: str, env: Env, sandbox_env: Env, is_abandoned: Callable[[], bool]) -> Iterator[Event | None]:
        while not self.turn.acquire(timeout=POLL_SECONDS):
            if is_abandoned():
                return
            yield None
        try:
            if self.kernel.process.poll() is not None:
                self.kernel = Kernel(self.language, self.cwd, sandbox_env)
            yield from self.kernel.run(request_for(self.language, code, env), is_abandoned)
        except OSError as error:
            yield {"type": "error", "name": type(error).__name__, "value": f"the interpreter cannot start: {error}", "traceback": ""}
        finally:
            self.turn.release()
