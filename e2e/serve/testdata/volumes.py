"""Volumes, with and without a sandbox that has them."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable

from e2b import Sandbox, Volume


def refused(words: str, call: Callable[[], object]) -> None:
    try:
        call()
    except Exception as error:  # noqa: BLE001
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {words!r}")


volume = Volume.create("data")
assert [(v.volume_id, v.name) for v in Volume.list()] == [(volume.volume_id, "data")]
refused("already has", lambda: Volume.create("data"))

made = volume.write_file("/in/a.txt", "from outside", uid=7, mode=0o640)
assert (made.path, made.size, made.uid, made.mode) == ("/in/a.txt", 12, 7, 0o640), made
refused("no volume", lambda: Sandbox.create(volume_mounts={"/data": "other"}))

box = Sandbox.create(volume_mounts={"/data": volume})
assert box.commands.run("cat /data/in/a.txt; echo from inside >/data/b.txt").stdout == "from outside"
assert volume.read_file("/b.txt") == "from inside\n"
box.commands.run("touch /data/c && rm /data/c", user="agent")
assert not volume.exists("/../etc/passwd")
refused("exists", lambda: volume.write_file("/b.txt", "x"))
volume.write_file("/in/a.txt", "replaced", force=True)
assert volume.update_metadata("/b.txt", gid=9, mode=0o600).gid == 9
assert not volume.exists("/x")
refused("", lambda: volume.make_dir("/x/y"))
assert volume.make_dir("/x/y", force=True).type.value == "directory"
volume.remove("/x")
assert [e.path for e in volume.list("/", depth=2)] == ["/b.txt", "/in", "/in/a.txt"]
refused("in use", lambda: Volume.destroy(volume.volume_id))
box.kill()

assert Volume.connect(volume.volume_id).read_file("/in/a.txt") == "replaced"
assert Volume.destroy(volume.volume_id)
assert Volume.list() == []
