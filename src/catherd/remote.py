"""Serves a Python agent over HTTP, for teams that declare it with `url`."""

import asyncio
import hmac
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import msgspec
from aiohttp import web

from catherd.harness.code import entry_point
from catherd.harness.messages import Message
from catherd.harness.remote import RemoteError, RemoteReport
from catherd.harness.verify import Answer
from catherd.spec.errors import NotDone, UsageError, describe
from catherd.spec.limits import SIZE
from catherd.spec.threads import invoke
from catherd.spec.together import is_compatible
from catherd.spec.values import lenient

REMEMBERED = 10_000


class _Declined(Exception):
    pass


@dataclass(frozen=True)
class RemoteTask:
    """What a served agent is given. It has no tools of the team's, and so no `call`."""

    input: Any
    contract: str
    id: str
    run_id: str
    session: str | None
    idempotency_key: str

    def decline(self, reason: str, missing: Sequence[str] = ()) -> NoReturn:
        raise _Declined(f"{reason} (missing: {', '.join(missing)})" if missing else reason)


def application(agent: Callable[..., Any], handles: Mapping[str, str], token: str) -> web.Application:
    """`handles` has the version of each contract. A task that comes twice is done once, while this process lives."""
    if len(token) < 8:
        raise UsageError("a served agent needs a token of at least 8 characters")
    reports: OrderedDict[str, asyncio.Task[RemoteReport]] = OrderedDict()

    async def work(message: Message) -> RemoteReport:
        task = RemoteTask(
            message.payload, message.contract or "", message.reply_to or "", message.run, message.session, message.id
        )
        try:
            answer = await invoke(await entry_point(agent), task)
        except _Declined as reason:
            return RemoteReport(error=RemoteError("declined", str(reason)))
        except NotDone as reason:
            reports.pop(message.id, None)
            return RemoteReport(error=RemoteError("not_done", str(reason)))
        return RemoteReport(**vars(answer if isinstance(answer, Answer) else Answer(answer)))

    async def handle(request: web.Request) -> web.Response:
        offered = request.headers.get("authorization", "").encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {token}".encode()):
            return web.Response(status=401, text="the token is missing or wrong")
        try:
            message = msgspec.json.decode(await request.read(), type=Message)
            if not (offer := handles.get(message.contract or "")) or not is_compatible(offer, message.version or ""):
                return web.Response(status=409, text=f"this agent handles {dict(handles)}")
        except (ValueError, RecursionError) as error:
            return web.Response(status=400, text=f"not a task: {error}")
        if message.id not in reports:
            reports[message.id] = asyncio.create_task(work(message))
            if len(reports) > REMEMBERED:
                reports.popitem(last=False)
        try:
            report = await asyncio.shield(reports[message.id])
        except Exception as error:
            reports.pop(message.id, None)  # whether to try again is for the team to say
            return web.Response(status=500, text=describe(error))
        return web.Response(
            body=lenient({**msgspec.structs.asdict(report), "error": msgspec.to_builtins(report.error)}),
            content_type="application/json",
        )

    app = web.Application(client_max_size=2 * SIZE)
    app.router.add_post("/", handle)
    return app


def serve(
    agent: Callable[..., Any], handles: Mapping[str, str], token: str, *, host: str = "127.0.0.1", port: int = 8100
) -> None:
    """Serve until interrupted."""
    web.run_app(application(agent, handles, token), host=host, port=port)
