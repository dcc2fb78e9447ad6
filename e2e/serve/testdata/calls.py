"""Makes each call of the manual's table, and prints "yes" or "no" and its name.

A call is "no" only if the server said that it does not support it.
"""

import inspect
import urllib.request
from collections.abc import Callable
from typing import Any

from e2b import PtySize, Sandbox, Secret, Template, Volume  # type: ignore[import-not-found]

box = Sandbox.create(timeout=1000)
commands, pty, files = box.commands, box.pty, box.files
tried: set[str] = set()


def call(name: str, make: Callable[[], Any], check: Callable[[Any], object] = lambda _: True) -> Any:
    tried.add(name)
    try:
        result = make()
    except Exception as error:
        if "is not supported" not in str(error):
            raise
        print("no", name)
        return None
    assert check(result), f"{name} gave {result!r}"
    print("yes", name)
    return result


def fetch(url: str, data: bytes | None = None) -> bytes:
    request = urllib.request.Request(url, data, {"Content-Type": "application/octet-stream"})
    with urllib.request.urlopen(request) as response:
        return bytes(response.read())


def state() -> str:
    return str(box.get_info().state.value)


call("Filesystem.make_dir", lambda: files.make_dir("/tmp/d"), bool)
watch = call("Filesystem.watch_dir", lambda: files.watch_dir("/tmp/d"))
call("Filesystem.write", lambda: files.write("/tmp/d/a", "A"), lambda _: watch.get_new_events())
call("Filesystem.write_files", lambda: files.write_files([{"path": "/tmp/d/b", "data": "B"}]))
call("Filesystem.rename", lambda: files.rename("/tmp/d/b", "/tmp/d/c"))
call("Filesystem.read", lambda: files.read("/tmp/d/c"), lambda text: text == "B")
call("Filesystem.remove", lambda: files.remove("/tmp/d/c"))
call("Filesystem.exists", lambda: files.exists("/tmp/d/c"), lambda found: not found)
call("Filesystem.list", lambda: files.list("/tmp/d"), lambda entries: [e.name for e in entries] == ["a"])
call("Filesystem.get_info", lambda: files.get_info("/tmp/d/a"), lambda info: info.size == 1)
call("Sandbox.upload_url", lambda: fetch(box.upload_url("/tmp/up"), b"U"))
call("Sandbox.download_url", lambda: fetch(box.download_url("/tmp/up")), lambda data: data == b"U")
call("Git.init", lambda: box.git.init("/tmp/repo"), lambda _: files.exists("/tmp/repo/.git"))

cat = call("Commands.run", lambda: commands.run("cat", background=True, stdin=True))
call("Commands.list", commands.list, lambda found: cat.pid in [p.pid for p in found])
again = call("Commands.connect", lambda: commands.connect(cat.pid))
call("Commands.send_stdin", lambda: commands.send_stdin(cat.pid, "a"))
call("Commands.stream_input", lambda: commands.stream_input(cat.pid, ["b", "c"]))
call("Commands.close_stdin", lambda: commands.close_stdin(cat.pid), lambda _: again.wait().stdout == "abc")
call("Commands.kill", lambda: commands.kill(commands.run("sleep 99", background=True).pid), bool)

shell = call("Pty.create", lambda: pty.create(PtySize(rows=24, cols=80)))
again = call("Pty.connect", lambda: pty.connect(shell.pid))
call("Pty.resize", lambda: pty.resize(shell.pid, PtySize(rows=7, cols=90)))
call("Pty.send_stdin", lambda: pty.send_stdin(shell.pid, b"stty size >/tmp/size\n"))
call("Pty.stream_input", lambda: pty.stream_input(shell.pid, [b"exit\n"]), lambda _: again.wait())
assert files.read("/tmp/size") == "7 90\n"
call("Pty.kill", lambda: pty.kill(pty.create(PtySize(rows=24, cols=80)).pid), bool)

call("Sandbox.get_host", lambda: box.get_host(80), lambda host: host == f"80-{box.sandbox_id}.sandboxes.test")
call("Sandbox.list", lambda: Sandbox.list().next_items(), lambda found: len(found) == 1)
call("Sandbox.get_metrics", box.get_metrics, bool)
call("Sandbox.set_timeout", lambda: box.set_timeout(900))
call("Sandbox.pause", box.pause, lambda _: state() == "paused" and not box.pause() and not box.is_running())
call("Sandbox.connect", box.connect, lambda _: state() == "running")
call("Sandbox.beta_pause", box.beta_pause, lambda _: state() == "paused")
call("Sandbox.get_info", lambda: (files.read("/tmp/up"), state()), lambda woken: woken == ("U", "running"))

snapshot = call("Sandbox.create_snapshot", lambda: box.create_snapshot("first"))
call("Sandbox.list_snapshots", lambda: box.list_snapshots().next_items(), lambda found: found == [snapshot])
call("Sandbox.create", lambda: Sandbox.create(snapshot.snapshot_id), lambda new: new.files.read("/tmp/up") == "U")
call("Sandbox.delete_snapshot", lambda: Sandbox.delete_snapshot(snapshot.snapshot_id), bool)
call("Sandbox.fork", box.fork, lambda forks: forks[0].files.read("/tmp/up") == "U")

call("Template.exists", lambda: (Template.exists("base"), Template.exists("other")), lambda both: both == (True, False))
call("Template.build", lambda: Template.build(Template().from_template("base"), "mine"))
call("Template.list", lambda: Template.list().next_items(), lambda found: len(found) == 1)
secret = call("Secret.create", lambda: Secret.create("api", "value"))
rule = {"transform": {"headers": {"Authorization": "Bearer " + Secret.fill("api")}}}
Sandbox.create(network={"rules": {"api.example.test": [rule]}})
call("Secret.list", lambda: Secret.list().next_items(), lambda found: found == [secret])
call("Secret.destroy", lambda: Secret.destroy("api"), bool)
call("Volume.list", Volume.list)
call("Sandbox.update_network", lambda: box.update_network({"deny_out": ["0.0.0.0/0"]}))
call("Sandbox.set_paused_retention", lambda: box.set_paused_retention(3600))
files.write("/etc/mcp-gateway/.token", "T")  # as a template's mcp-gateway would
call("Sandbox.get_mcp_url", box.get_mcp_url, lambda url: url.endswith(".sandboxes.test/mcp"))
call("Sandbox.get_mcp_token", box.get_mcp_token, lambda token: token == "T")

call("Sandbox.kill", box.kill, bool)
call("Sandbox.is_running", box.is_running, lambda running: not running)

for kind in map(type, (box, commands, pty, files)):
    for method, _ in inspect.getmembers(kind, callable):
        name = f"{kind.__name__}.{method}"
        assert method.startswith("_") or name in tried, f"{name} was not tried"
