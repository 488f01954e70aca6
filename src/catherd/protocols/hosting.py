"""What serving a team over MCP and over A2A share: who may call, and how a result is told."""

import asyncio
import hmac
import socket
from collections.abc import Container
from typing import Any

from catherd.flow.runs import Result
from catherd.spec.contract import Contract
from catherd.spec.errors import NotFoundError, UsageError, unknown
from catherd.team import Team

LOOPBACK = ("127.0.0.1", "localhost", "::1")
MAX_BODY = 8_000_000
TOKEN = "CATHERD_PROTOCOL_TOKEN"  # noqa: S105


def offered(team: Team, names: tuple[str, ...] = ()) -> dict[str, Contract]:
    runnable = team.definition.runnable
    for name in set(names) - runnable.keys():
        raise UsageError(unknown("contract or workflow", name, runnable))
    return {name: contract for name, (contract, _) in runnable.items() if not names or name in names}


def description(name: str, contract: Contract) -> str:
    return contract.objective or f"Run {name}."


async def own_run(team: Team, run_id: str, user: str, names: Container[str]) -> tuple[str, Result]:
    """What a run is of, and where it stands. Callers see only the runs that came in the same way."""
    rows = await team.query(lambda tx: tx.execute("SELECT name FROM runs WHERE id = ? AND owner = ?", run_id, user))
    if not rows or rows[0][0] not in names:
        raise NotFoundError(f"there is no run '{run_id[:100]}'")
    return rows[0][0], await team.result(run_id)


def unfinished(result: Result) -> str:
    """Why a run has no output. The caller is never the one who decides a review."""
    if result.error:
        return f"Run {result.run_id} {result.status} ({result.error.code}): {result.error.message}"
    reviews = ", ".join(f"{review.kind} {review.id}" for review in result.reviews)
    return f"Run {result.run_id} waits for a person ({reviews}). Do not start it again."


class Door:
    """Lets in a caller with the token. With no token, only programs on this machine, and no web page."""

    def __init__(self, app: Any, token: str | None, public: tuple[str, ...] = ()) -> None:
        self._app, self._token, self._public = app, token, public

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and (refusal := self._refusal(scope)):
            from starlette.responses import JSONResponse

            headers = {"WWW-Authenticate": "Bearer"} if refusal[0] == 401 else None
            return await JSONResponse({"error": refusal[1]}, refusal[0], headers)(scope, receive, send)
        await self._app(scope, receive, send)
        return None

    def _refusal(self, scope: Any) -> tuple[int, str] | None:
        headers: dict[bytes, bytes] = dict(scope["headers"])
        if not self._token:
            host = headers.get(b"host", b"").decode("latin-1").lower()
            if b"origin" in headers or not any(
                host == each or host.startswith(f"{each}:") for each in (*LOOPBACK[:2], "[::1]")
            ):
                return 403, f"without {TOKEN}, only programs on this machine may call"
        elif scope["path"] not in self._public:
            scheme, _, given = headers.get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self._token.encode()):
                return 401, "send the token as `Authorization: Bearer TOKEN`"
        if b"transfer-encoding" in headers:
            return 411, "a request needs a Content-Length"
        return (
            (413, f"a request can take {MAX_BODY:,} bytes")
            if int(headers.get(b"content-length", 0)) > MAX_BODY
            else None
        )


def listen(team: Team, host: str, port: int) -> socket.socket:
    if host not in LOOPBACK and not team.env.get(TOKEN):
        raise UsageError(f"to listen on {host}, set {TOKEN} to the token that callers must send")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None


def address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(app: Any, listener: socket.socket) -> None:
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none", timeout_graceful_shutdown=5))
    serving = asyncio.ensure_future(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = True
        await serving
