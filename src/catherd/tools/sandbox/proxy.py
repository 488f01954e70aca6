"""A sandboxed tool's only way out: an HTTP proxy on a Unix socket, which connects to listed hosts."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from catherd.spec.errors import UsageError
from catherd.tools.hosts import HostGuard

MAX_CONNECTIONS = 64
MAX_NOTED = 50


@asynccontextmanager
async def proxy(hosts: Sequence[str], used: dict[str, Any]) -> AsyncIterator[Path]:
    """Gives the socket's path. The hosts that were reached or refused are noted in `used`."""
    guard, serving = HostGuard(hosts), set[asyncio.Task[None]]()

    def note(kind: str, host: str) -> None:
        if host not in (noted := used.setdefault(kind, [])) and len(noted) < MAX_NOTED:
            noted.append(host)

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            line, *headers = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")[:-2]
            method, target, version = line.split(" ")
            url = urlsplit(f"//{target}" if method == "CONNECT" else target)
            host, port = url.hostname or "", url.port or 80
            try:
                far_reader, far_writer = await _connect(await guard.resolve(host, port), port)
            except (UsageError, OSError) as error:
                note("refused_hosts", f"{host[:200]}:{port}")
                status = "403 Host not listed" if isinstance(error, UsageError) else "502 Cannot connect"
                writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{error}".encode())
                return
            note("hosts", f"{host}:{port}")
            if method == "CONNECT":
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            else:  # one request a connection, since the next may be for another host
                kept = [each for each in headers if not each.lower().startswith(("proxy-", "connection:"))]
                path = (url.path or "/") + (f"?{url.query}" if url.query else "")
                far_writer.write(
                    "\r\n".join([f"{method} {path} {version}", *kept, "Connection: close\r\n\r\n"]).encode("latin-1")
                )
            sending = asyncio.create_task(_pump(reader, far_writer))
            try:
                await _pump(far_reader, writer)
            finally:
                sending.cancel()
                far_writer.close()
        except ValueError, EOFError, OSError, asyncio.LimitOverrunError:
            writer.write(b"HTTP/1.1 400 Bad request\r\nConnection: close\r\n\r\n")
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(serving) >= MAX_CONNECTIONS:
            return writer.close()
        serving.add(task := asyncio.create_task(serve(reader, writer)))
        return task.add_done_callback(serving.discard)

    with tempfile.TemporaryDirectory(prefix="catherd-") as folder:
        server = await asyncio.start_unix_server(accept, path := Path(folder, "socket"))
        path.chmod(0o666)  # the folder keeps other users out
        try:
            yield path
        finally:
            server.close()
            for task in serving:
                task.cancel()
            await asyncio.gather(*serving, return_exceptions=True)


async def _connect(addresses: list[str], port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    for address in addresses[:-1]:
        with suppress(OSError):
            return await asyncio.open_connection(address, port)
    return await asyncio.open_connection(addresses[-1], port)


async def _pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
