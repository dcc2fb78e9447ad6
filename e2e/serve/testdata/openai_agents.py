"""The OpenAI Agents SDK's sandbox sessions, with exposed ports and the code interpreter."""

# mypy: disable-error-code="import-not-found"

import asyncio
import io
import socket
from pathlib import Path
from typing import Any

import httpx
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from e2b_code_interpreter import AsyncSandbox

resolve = socket.getaddrinfo


def wildcard_dns(_host: object, *args: Any, **options: Any) -> Any:
    return resolve("127.0.0.1", *args, **options)


async def main() -> None:
    client = E2BSandboxClient()
    session = await client.create(options=E2BSandboxClientOptions("e2b_code_interpreter", exposed_ports=(8000,)))
    async with session:
        await session.write(Path("page.txt"), io.BytesIO(b"hello"))
        started = await session.exec("httpd -p 127.0.0.1:8000 </dev/null >/dev/null 2>&1; pwd")
        assert started.exit_code == 0, started
        endpoint = await session.resolve_exposed_port(8000)
        async with httpx.AsyncClient() as stranger:
            assert (await stranger.get(endpoint.url_for("http") + "page.txt")).text == "hello"

        sandbox = await AsyncSandbox.connect(session.state.sandbox_id)
        execution = await sandbox.run_code(f"open('{started.stdout.decode().strip()}/page.txt').read()")
        assert execution.text == "hello", execution
    await client.delete(session)


socket.getaddrinfo = wildcard_dns  # type: ignore[assignment]
asyncio.run(main())
