"""Serves the API of E2B's code interpreter, on the sandbox's loopback.

It checks no token: `paddock serve` does, and nothing else reaches the port from outside.
"""

import base64
import contextlib
import json
import os
import re
import select
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from context import LANGUAGES, Context, Env, Event

PORT = 49999
MAX_BODY = 32 << 20
MAX_CONTEXTS = 100
KEEPALIVE_SECONDS = 5

lock = threading.RLock()
contexts: dict[str, Context] = {}
defaults: dict[str, Context] = {}  # by language


class Refusal(Exception):
    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


def text_in(body: dict[str, Any], field: str) -> str:
    value = body.get(field) or ""
    if not isinstance(value, str) or "\0" in value:
        raise Refusal(f"{field} takes a string with no NUL")
    return value


def language_in(body: dict[str, Any]) -> str:
    name = text_in(body, "language").lower() or "python"
    if name not in LANGUAGES:
        raise Refusal(f"the language {name[:40]!r} is not supported: use python, javascript or bash")
    return LANGUAGES[name]


def env_in(body: dict[str, Any]) -> Env:
    env = body.get("env_vars") or {}
    if not isinstance(env, dict) or not all(name.isascii() and name.isidentifier() for name in env):
        raise Refusal("env_vars takes an object whose keys are names of variables")
    return {name: text_in(env, name) for name in env}


def find(context_id: str) -> Context:
    with lock:
        if context_id not in contexts:
            raise Refusal(f"there is no context {context_id[:100]!r}", HTTPStatus.NOT_FOUND)
        return contexts[context_id]


def create(language: str, cwd: str, env: Env) -> Context:
    with lock:
        if len(contexts) >= MAX_CONTEXTS:
            raise Refusal(f"a sandbox may have {MAX_CONTEXTS} contexts: remove one", HTTPStatus.TOO_MANY_REQUESTS)
        try:
            context = Context(language, os.path.abspath(cwd), env)
        except OSError as error:
            raise Refusal(f"a {language} context cannot start: {error}") from error
        contexts[context.id] = context
        return context


def default(language: str, env: Env) -> Context:
    with lock:
        if language not in defaults or defaults[language].id not in contexts:
            defaults[language] = create(language, "", env)
        return defaults[language]


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        try:
            self.route(self.read_body())
        except Refusal as refusal:
            self.reply(str(refusal), refusal.status)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_: Any) -> None:
        pass

    def read_body(self) -> dict[str, Any]:
        size = self.headers.get("Content-Length", "0")
        if "Transfer-Encoding" in self.headers or not size.isdecimal() or int(size) > MAX_BODY:
            raise Refusal(f"a request needs a Content-Length, of up to {MAX_BODY >> 20} MiB")
        try:
            body = json.loads(self.rfile.read(int(size)) or "{}")
        except (ValueError, RecursionError) as error:
            raise Refusal(f"the body is not JSON: {error}") from error
        if not isinstance(body, dict):
            raise Refusal("the body is not a JSON object")
        return body

    def sandbox_env(self) -> Env:
        """Returns the variables with which the sandbox was created, which `paddock serve` sends in pieces."""
        return dict(json.loads(base64.b64decode("".join(self.headers.get_all("Paddock-Env", []))) or "{}"))

    def route(self, body: dict[str, Any]) -> None:
        match [self.command, *re.findall("[^/]+", self.path.partition("?")[0])]:
            case ["GET", "health"]:
                self.reply("OK")
            case ["POST", "execute"]:
                self.execute(body)
            case ["POST", "contexts"]:
                self.reply(create(language_in(body), text_in(body, "cwd"), self.sandbox_env()).describe())
            case ["GET", "contexts"]:
                default("python", self.sandbox_env())
                self.reply([context.describe() for context in list(contexts.values())])
            case ["POST", "contexts", context_id, "restart"]:
                find(context_id).kernel.kill()
                self.reply("")
            case ["DELETE", "contexts", context_id]:
                find(context_id).kernel.kill()
                with lock:
                    contexts.pop(context_id, None)
                self.reply("")
            case _:
                raise Refusal("the interpreter has no such route", HTTPStatus.NOT_FOUND)

    def reply(self, content: object, status: HTTPStatus = HTTPStatus.OK) -> None:
        kind, text = ("text/plain", content) if isinstance(content, str) else ("application/json", json.dumps(content))
        self.start(status, kind)
        self.wfile.write(text.encode(errors="replace"))

    def start(self, status: HTTPStatus, kind: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def execute(self, body: dict[str, Any]) -> None:
        code, env, context_id = text_in(body, "code"), env_in(body), text_in(body, "context_id")
        if context_id and body.get("language"):
            raise Refusal("give a context or a language, but not both")
        context = find(context_id) if context_id else default(language_in(body), self.sandbox_env())
        self.start(HTTPStatus.OK, "application/x-ndjson")
        sent_at = time.monotonic()
        for event in context.run(code, env, self.sandbox_env(), self.has_hung_up):
            if event or time.monotonic() - sent_at > KEEPALIVE_SECONDS:
                self.send(event or {"type": "keepalive"})
                sent_at = time.monotonic()
        self.send({"type": "end_of_execution"})

    def send(self, event: Event) -> None:
        with contextlib.suppress(OSError):  # the context must hear the code out, and asks has_hung_up
            self.wfile.write(json.dumps(event).encode() + b"\n")

    def has_hung_up(self) -> bool:
        try:
            return bool(select.select([self.connection], [], [], 0)[0]) and not self.connection.recv(1, socket.MSG_PEEK)
        except OSError:
            return True


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 128


if __name__ == "__main__":
    Server(("127.0.0.1", PORT), Handler).serve_forever()
