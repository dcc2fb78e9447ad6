"""Lends the official MCP client to a test: a JSON request in, a JSON result out, one a line.

The arguments are the way to negotiate, and then a URL and a token, or a server's command line.
"""

# Only the client's own environment has it.
# mypy: disable-error-code="import-not-found"

import asyncio
import json
import os
import sys

from mcp import Client, MCPError, StdioServerParameters
from mcp.client.oauth import BearerAuth


async def main(mode: str, server: str, *args: str) -> None:
    if "://" in server:
        client = Client(server, mode=mode, auth=BearerAuth(args[0]))
    else:
        command = StdioServerParameters(
            command=server, args=list(args), env=dict(os.environ)
        )
        client = Client(command, mode=mode)
    async with client:
        while line := await asyncio.to_thread(sys.stdin.readline):
            request = json.loads(line)
            try:
                result = await (
                    client.call_tool(**request) if request else client.list_tools()
                )
                print(result.model_dump_json(by_alias=True), flush=True)
            except MCPError as error:
                content = [{"type": "text", "text": str(error)}]
                print(json.dumps({"isError": True, "content": content}), flush=True)


asyncio.run(main(*sys.argv[1:]))
