"""A worker's probes and metrics, over HTTP. They hold no data of any run, and so need no key."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from catherd.bus.bus import Bus
from catherd.insight.metrics import process_text
from catherd.spec.errors import UsageError

_TOTALS = {
    "hints": "Hints received from the broker.",
    "takeovers": "Mailboxes taken from workers that died or froze.",
    "quarantined": "Tasks stopped because workers kept dying on them.",
}


@asynccontextmanager
async def health(bus: Bus, host: str, port: int) -> AsyncIterator[None]:
    async def alive(_: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def ready(_: web.Request) -> web.Response:
        state = {"working": bool(bus.shift and not bus.shift.is_draining), "store": bus.presence.is_connected}
        # A worker without its broker is slower, and no less able.
        return web.json_response(
            state | {"broker": bus.dispatcher.is_connected}, status=200 if all(state.values()) else 503
        )

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=_metrics(bus), headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.add_routes([web.get("/health", alive), web.get("/ready", ready), web.get("/metrics", metrics)])
    await (runner := web.AppRunner(app, access_log=None, shutdown_timeout=1)).setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise UsageError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        yield
    finally:
        await runner.cleanup()


def _metrics(bus: Bus) -> bytes:
    shift = bus.shift
    rows = [
        ("slots", "gauge", "Tasks that this worker may have at once.", shift.slots if shift else 0),
        ("tasks", "gauge", "Tasks that it has now.", shift.tasks if shift else 0),
        ("store_up", "gauge", "Whether it reaches the store.", bus.presence.is_connected),
        ("broker_up", "gauge", "Whether it reaches a broker.", bus.dispatcher.is_connected),
        *((f"{name}_total", "counter", text, shift.totals[name] if shift else 0) for name, text in _TOTALS.items()),
    ]
    page = "".join(
        f"# HELP catherd_worker_{name} {text}\n# TYPE catherd_worker_{name} {kind}\ncatherd_worker_{name} {value:d}\n"
        for name, kind, text, value in rows
    ).encode()
    return page + process_text()
