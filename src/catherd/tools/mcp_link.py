"""One connection to an MCP server, through the official SDK. All the runs of a team share it."""

import asyncio
import os
import shutil
import threading
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client, ConnectionClosedError, MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from catherd import __version__
from catherd.spec.errors import NotDone, UsageError
from catherd.spec.threads import in_thread
from catherd.spec.toolkinds import Mcp
from catherd.spec.values import brief
from catherd.tools.workshop import Workshop

MAX_TOOLS = 5000
LAST_OUTPUT = 1500
_REFUSALS = (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)


class LastOutput:
    """The end of what a server writes to its standard error."""

    def __init__(self) -> None:
        source, target = os.pipe()
        self.file, self._end = open(target, "w"), b""  # noqa: SIM115
        self._reader = threading.Thread(target=self._read, args=(source,), daemon=True)
        self._reader.start()

    def _read(self, source: int) -> None:
        with open(source, "rb", buffering=0) as file:
            while data := file.read(65536):
                self._end = (self._end + data)[-LAST_OUTPUT:]

    async def told(self) -> str:
        self.file.close()
        await in_thread(lambda: self._reader.join(1))
        return f"; its last output: {text}" if (text := self._end.decode(errors="replace").strip()) else ""


class Link:
    """Connects at the first call, and again after the server has died."""

    def __init__(self, name: str, declared: Mcp, workshop: Workshop) -> None:
        self._name, self._declared, self._workshop = name, declared, workshop
        self._current: _Connection | None = None
        self._all: set[asyncio.Task[None]] = set()
        workshop.stack.push_async_callback(self._close)

    async def tools(self) -> list[types.Tool]:
        client, found, cursor, seen = await self._connected().client(), list[types.Tool](), None, set[str]()
        while True:
            page = await client.list_tools(cursor=cursor)
            found += page.tools
            if not (cursor := page.next_cursor):
                return found
            if cursor in seen or max(len(found), len(seen)) > MAX_TOOLS:
                raise UsageError(f"the MCP server '{self._name}' lists its tools without end")
            seen.add(cursor)

    async def call(self, tool: str, args: dict[str, Any]) -> types.CallToolResult:
        connection = self._connected()
        client = await connection.client()
        try:
            return await client.call_tool(tool, args)
        except ConnectionClosedError:
            connection.ending.set()
            raise UsageError(f"the MCP server '{self._name}' has gone{await connection.last_output()}") from None
        except MCPError as error:
            if error.code == types.INVALID_REQUEST:  # such as a session that a restarted server no longer knows
                connection.ending.set()
            raise (NotDone if error.code in _REFUSALS else UsageError)(brief(error.message, 1500)) from None

    def _connected(self) -> _Connection:
        if self._current is None or self._current.ending.is_set():
            self._current = _Connection(self._name, self._declared, self._workshop)
            self._all.add(self._current.task)
            self._current.task.add_done_callback(self._all.discard)
        return self._current

    async def _close(self) -> None:
        if self._current:
            self._current.close()
        await asyncio.gather(*self._all, return_exceptions=True)


class _Connection:
    """The SDK's client must be opened and closed by one task, so it has its own, which no run's end cancels."""

    def __init__(self, name: str, declared: Mcp, workshop: Workshop) -> None:
        self._name, self._declared, self._workshop = name, declared, workshop
        self.ending = asyncio.Event()
        self._output: LastOutput | None = None
        self._timer: asyncio.Timeout | None = None
        self._ready: asyncio.Future[Client | str] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._hold())

    async def client(self) -> Client:
        if isinstance(found := await asyncio.shield(self._ready), str):
            raise NotDone(found)
        return found

    async def last_output(self) -> str:
        return await self._output.told() if self._output else ""

    def close(self) -> None:
        self.ending.set()
        if self._timer and not self._timer.expired():
            self._timer.reschedule(0)

    async def _hold(self) -> None:
        about = types.Implementation(name="catherd", version=__version__)
        try:
            async with AsyncExitStack() as stack:
                client = Client(
                    await self._transport(stack), client_info=about, cache=None, validate_tool_results=False
                )
                try:
                    async with asyncio.timeout(self._declared.start_timeout) as self._timer:
                        await stack.enter_async_context(client)
                finally:
                    self._timer = None
                self._ready.set_result(client)
                await self.ending.wait()
        except Exception as error:
            if not self._ready.done():
                reason = _reason(error, self._declared) + await self.last_output()
                self._ready.set_result(f"cannot connect to the MCP server '{self._name}': {reason}")
        finally:
            self.ending.set()
            if self._output:
                self._output.file.close()

    async def _transport(self, stack: AsyncExitStack) -> Any:
        declared, folder, settings = self._declared, self._workshop.folder, self._workshop.settings
        if declared.url:
            timeout = httpx2.Timeout(None, connect=declared.start_timeout)  # a call has its tool's timeout
            http = httpx2.AsyncClient(headers=settings(dict(declared.headers)), timeout=timeout)
            http = await stack.enter_async_context(http)
            return streamable_http_client(settings(declared.url), http_client=http, keep_open_on_network_error=True)
        command, env = settings(declared.command), settings(dict(declared.env))
        # On Windows, `npx` is `npx.cmd`, which only a look along the path finds.
        program = shutil.which(
            folder / command if Path(command).parent.name or "/" in command else command, path=env.get("PATH")
        )
        if not program:
            raise UsageError(f"there is no program '{command}'")
        self._output = LastOutput()
        parameters = StdioServerParameters(
            command=str(program), args=settings(list(declared.args)), env=env, cwd=folder
        )
        return stdio_client(parameters, self._output.file)


def _reason(error: BaseException, declared: Mcp) -> str:
    """An HTTP client's own text is left out, as it can hold an address with a key in it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"it did not answer within {declared.start_timeout:g} s"
    return (
        brief(str(error), 500) if isinstance(error, UsageError | NotDone | MCPError | OSError) else type(error).__name__
    )
