"""Serving the application until a signal, and then draining."""

import asyncio
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from catherd.server.app import create_app
from catherd.server.service import Service, Settings
from catherd.spec.errors import UsageError
from catherd.team import Team

DRAIN = 20


class _Server(uvicorn.Server):
    service: Service

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again once it has stopped, before the runs in flight have drained.
        before = {number: signal.signal(number, self.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self.service.draining = True
        await super().shutdown(sockets)


def serve(team: Team, host: str, port: int, settings: Settings, worker: bool, say: Callable[[str], None]) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise UsageError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)  # noqa: S104
    url = team.env.get("CATHERD_URL", "").rstrip("/") or f"http://{shown}:{listener.getsockname()[1]}"
    app = create_app(team, settings, worker=worker)
    config = uvicorn.Config(
        app, log_level="warning", access_log=False, server_header=False, ws="none", timeout_graceful_shutdown=DRAIN
    )
    server = _Server(config)
    server.service = service = app.state.service

    async def main() -> None:
        async with team:
            if secret := team.env.get("CATHERD_ADMIN_KEY", "").strip():
                await service.keys.adopt(secret)
            elif not await service.keys.listed():
                secret = (await service.keys.create("admin", "admin")).secret
                # After the #, the key reaches no server's log.
                say(f"Sign in at {url}/sign-in#{secret}\nAfter the # is the admin key, shown only this once.")
            say(f"Serving on {url}" + ("" if secret else "; `catherd keys --add USER --role ROLE` makes a key"))
            await server.serve([listener])

    with listener:
        asyncio.run(main())  # uvloop accepts one connection a turn, so new clients of a busy server would wait
