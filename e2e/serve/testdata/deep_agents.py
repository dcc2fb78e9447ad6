"""Every tool of LangChain's backend for Deep Agents."""

# mypy: disable-error-code="import-not-found"

import asyncio

import e2b
from langchain_e2b import AsyncE2BSandbox, E2BSandbox

sandbox = e2b.Sandbox.create(timeout=3600)
backend = E2BSandbox(sandbox=sandbox, workdir="/tmp")

result = backend.execute("pwd; echo warning >&2; exit 2")
assert (result.output, result.exit_code) == ("/tmp\n\nwarning\n", 2), result
assert backend.execute("sleep 1d", timeout=1).exit_code == 124

path = "/tmp/app/main.py"
assert backend.write(path, "print('hello')\n").error is None
assert backend.write(path, "again").error, "an existing file was overwritten"
assert backend.edit(path, "hello", "it's $HOME").occurrences == 1
assert "it's $HOME" in backend.read(path).file_data["content"]
assert [entry["path"] for entry in backend.ls("/tmp/app").entries] == [path]
assert [m["path"] for m in backend.glob("**/*.py", "/tmp/app").matches] == ["main.py"]
assert [(m["path"], m["line"]) for m in backend.grep("$HOME", "/tmp/app").matches] == [
    (path, 1)
]

# A long edit goes by way of uploads.
long = "x" * 200_000
assert backend.edit(path, "it's $HOME", long).error is None
assert backend.execute(f"python3 {path}").output == long + "\n"

uploads = backend.upload_files([("/tmp/data", b"\x00\xff"), ("/tmp/app", b"")])
assert [upload.error for upload in uploads] == [None, "is_directory"]
downloads = backend.download_files(["/tmp/data", "/missing"])
assert [(d.content, d.error) for d in downloads] == [
    (b"\x00\xff", None),
    (None, "file_not_found"),
]


async def asynchronously() -> None:
    same = await e2b.AsyncSandbox.connect(sandbox.sandbox_id)
    backend = AsyncE2BSandbox(sandbox=same, workdir="/tmp")
    assert (await backend.awrite("/tmp/note", "kept")).error is None
    assert (await backend.aexecute("cat note")).output == "kept"


asyncio.run(asynchronously())
sandbox.kill()
