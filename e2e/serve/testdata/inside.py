"""Commands, terminals and files, with e2b 2.31 and with the current release."""

# mypy: disable-error-code="import-not-found"

import asyncio
import hashlib
import io
import random
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any

import e2b

sandbox = e2b.Sandbox.create(timeout=3600, envs={"A": "sandbox", "B": "sandbox"})
commands, files, pty = sandbox.commands, sandbox.files, sandbox.pty
current = hasattr(commands, "stream_input")


def raises(kind: type[Exception], words: str, call: Callable[[], object]) -> Any:
    try:
        call()
    except kind as error:
        assert words in str(error), error
        return error
    raise AssertionError(f"no {kind.__name__} with {words!r}")


def eventually(condition: Callable[[], object]) -> None:
    while not condition():  # the test has the deadline
        time.sleep(0.05)


def foreground() -> None:
    seen: list[str] = []
    result = commands.run(
        "echo $A $B $USER $PWD; echo é >&2; cat",
        envs={"B": "command"},
        user="agent",
        cwd="/tmp",
        on_stdout=seen.append,
    )
    assert (result.stdout, result.stderr) == ("sandbox command agent /tmp\n", "é\n")
    assert "".join(seen) == result.stdout
    many = "".join(f"{n}\n" for n in range(1, 100_001))
    assert commands.run("seq 100000").stdout == many

    failed = raises(e2b.CommandExitException, "", lambda: commands.run("exit 3"))
    assert failed.exit_code == 3
    invalid = e2b.InvalidArgumentException
    raises(invalid, "/missing", lambda: commands.run("true", cwd="/missing"))
    raises(invalid, "not in the image", lambda: commands.run("true", user="user"))

    raises(e2b.TimeoutException, "", lambda: commands.run("sleep 1d", timeout=1))
    eventually(lambda: not commands.list())


def background() -> None:
    cat = commands.run("echo early; cat", background=True, stdin=True, timeout=0)
    [listed] = commands.list()
    assert (listed.pid, listed.args[-1]) == (cat.pid, "echo early; cat")
    cat.disconnect()
    commands.send_stdin(cat.pid, "late\n")
    if current:
        commands.stream_input(cat.pid, ["in ", b"pieces\n"])
    commands.close_stdin(cat.pid)
    want = "early\nlate\n" + ("in pieces\n" if current else "")
    assert commands.connect(cat.pid).wait().stdout == want

    sleeper = commands.run("sleep 1d", background=True, timeout=0)
    raises(e2b.SandboxException, "input", lambda: commands.send_stdin(sleeper.pid, "x"))
    assert sleeper.kill()
    assert raises(e2b.CommandExitException, "", sleeper.wait).exit_code == 137
    assert not sleeper.kill()
    raises(e2b.NotFoundException, "99999", lambda: commands.connect(99999))

    trap = "trap 'echo caught; exit' TERM; touch /tmp/set; while :; do sleep 0.1; done"
    trapper = commands.run(trap, background=True, timeout=0)
    eventually(lambda: files.exists("/tmp/set"))
    commands.run(f"kill {trapper.pid}")  # its number is the one that the guest knows
    assert trapper.wait().stdout == "caught\n"


def terminal() -> None:
    shell = pty.create(e2b.PtySize(rows=30, cols=100), timeout=0)
    shell.disconnect()
    pty.send_stdin(shell.pid, b"stty size; echo $TERM $((6*7)); touch /tmp/typed\r")
    eventually(lambda: files.exists("/tmp/typed"))

    again, screen = pty.connect(shell.pid), bytearray()
    pty.resize(shell.pid, e2b.PtySize(rows=40, cols=120))
    pty.send_stdin(shell.pid, b"stty size; exit\r")
    again.wait(on_pty=screen.extend)
    for line in b"30 100\r\n", b"xterm-256color 42\r\n", b"40 120\r\n":
        assert line in screen, screen
    assert pty.kill(pty.create(e2b.PtySize(rows=1, cols=1)).pid)


def content() -> None:
    info = files.write("a dir/é &+%.txt", "text", user="agent")
    assert (info.name, info.path) == ("é &+%.txt", "/home/agent/a dir/é &+%.txt")
    assert files.read(info.path) == "text"
    files.write(info.path, "")
    assert files.read(info.path) == ""

    data = random.Random(1).randbytes(2 << 20)
    for options in {}, {"use_octet_stream": True}, {"gzip": True}:
        files.write("/tmp/data", io.BytesIO(data), **options)
        digest = commands.run("sha256sum </tmp/data; rm /tmp/data").stdout
        assert digest.startswith(hashlib.sha256(data).hexdigest()), options
    files.write_files(
        [{"path": "/tmp/x/1", "data": data}, {"path": "/tmp/x/y/2", "data": "2"}]
    )
    assert files.read("/tmp/x/1", format="bytes", gzip=True) == data
    assert b"".join(files.read("/tmp/x/y/2", format="stream")) == b"2"

    refused = e2b.SandboxException
    raises(e2b.FileNotFoundException, "/missing", lambda: files.read("/missing"))
    raises(e2b.InvalidArgumentException, "directory", lambda: files.read("/tmp"))
    raises(refused, "permission denied", lambda: files.write("/x", data, user="agent"))


def metadata() -> None:
    assert files.write("/m/a", "", metadata={"Author": "me", "n": "1"}).metadata == {"author": "me", "n": "1"}
    assert files.write("/m/a", "x", metadata={"n": "2"}).metadata == {"n": "2"}
    assert files.rename("/m/a", "/m/b").metadata == {"n": "2"}
    assert [entry.metadata for entry in files.list("/m")] == [{"n": "2"}]
    raises(e2b.InvalidArgumentException, "limit of 4096", lambda: files.write("/m/b", "y", metadata={"n": "3" * 5000}))
    assert files.read("/m/b") == "x"
    files.write("/m/b", "y")
    assert files.get_info("/m/b").metadata is None


def directories() -> None:
    assert files.make_dir("/d/sub")
    assert not files.make_dir("/d/sub")
    commands.run("cd /d; echo 123 >sub/f; chmod 640 sub/f; ln -s sub link")
    assert [entry.name for entry in files.list("/d")] == ["link", "sub"]
    assert files.list("/d", depth=2)[-1].path == "/d/sub/f"
    assert files.get_info("/d/link").symlink_target == "/d/sub"

    info = files.rename("/d/sub/f", "/d/g")
    assert (info.type, info.size, info.mode) == (e2b.FileType.FILE, 4, 0o640)
    assert (info.permissions, info.owner, info.group) == ("-rw-r-----", "root", "root")
    assert info.modified_time.year > 2020
    raises(e2b.FileNotFoundException, "", lambda: files.rename("/d/sub/f", "/d/h"))
    files.remove("/d")
    assert not files.exists("/d")


def watching() -> None:
    files.make_dir("/w")
    watcher = files.watch_dir("/w", recursive=True, include_entry=True)
    files.write("/w/new/f", "x")
    seen: dict[tuple[str, str], Any] = {}

    def has_seen() -> bool:
        seen.update({(e.type.value, e.name): e.entry for e in watcher.get_new_events()})
        return ("write", "new/f") in seen

    eventually(has_seen)
    assert seen["create", "new"].type == e2b.FileType.DIR
    files.write("/w/g", "x")
    eventually(lambda: has_seen() and ("write", "g") in seen)
    assert [action for action, name in seen if name == "g"] == ["create", "chmod", "write"]
    watcher.stop()
    raises(e2b.FileNotFoundException, "", lambda: files.watch_dir("/missing"))


def signed_urls() -> None:
    def fetch(url: str, data: bytes | None = None) -> bytes:
        headers = {"Content-Type": "application/octet-stream"}
        with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as r:
            return bytes(r.read())

    fetch(sandbox.upload_url("signed", user="agent"), b"by URL")
    url = sandbox.download_url("/home/agent/signed", use_signature_expiration=600)
    assert fetch(url) == b"by URL"
    denied = urllib.error.HTTPError
    raises(denied, "401", lambda: fetch(url, b"not for writing"))
    raises(denied, "401", lambda: fetch(url.replace("signed", "other")))
    expired = raises(denied, "401", lambda: fetch(sandbox.download_url("/home/agent/signed", use_signature_expiration=-9)))
    assert b"signature is already expired" in expired.read()


async def asynchronously() -> None:
    same = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    events: asyncio.Queue[Any] = asyncio.Queue()
    watcher = await same.files.watch_dir("/w", events.put_nowait)
    results = await asyncio.gather(*(same.commands.run(f"echo {n}") for n in range(4)))
    assert [result.stdout for result in results] == ["0\n", "1\n", "2\n", "3\n"]
    await same.files.make_dir("/w/async")
    assert (await events.get()).name == "async"
    await watcher.stop()


for part in foreground, background, terminal, content, directories, watching:
    part()
if current:
    metadata()
signed_urls()
asyncio.run(asynchronously())

# A command that is waited for hears of its sandbox's end.
doomed = commands.run("sleep 1d", background=True, timeout=0)
sandbox.kill()
raises(e2b.SandboxException, "", doomed.wait)
