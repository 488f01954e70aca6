"""The HTTP API."""

from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from catherd.flow.corrections import Correction
from catherd.flow.registry import Listing
from catherd.flow.runs import Result, Status
from catherd.harness.messages import Review
from catherd.insight.metrics import CONTENT_TYPE
from catherd.insight.overview import Alert
from catherd.insight.trace import TaskTrace
from catherd.server import audit, shapes
from catherd.server.caller import Caller
from catherd.server.keys import Key, NewKey
from catherd.server.problems import Refusal
from catherd.server.shapes import Name, data, gives
from catherd.spec.errors import InputError, StoreError
from catherd.spec.values import encode

router = APIRouter(prefix="/v1", route_class=shapes.StrictRoute, generate_unique_id_function=lambda route: route.name)
LARGEST = 2**62


async def _caller(request: Request) -> Caller:
    return request.state.caller  # type: ignore[no-any-return]


Who = Annotated[Caller, Depends(_caller)]
Limit = Annotated[int, Query(ge=1, le=1000)]
Position = Annotated[int | None, Query(ge=0, le=LARGEST)]
Wait = Annotated[float, Query(ge=0, le=300, description="Seconds to wait for the run to end or to need a person.")]


def _content(media_type: str) -> dict[str, Any]:
    return {"response_class": Response, "responses": {200: {"content": {media_type: {}}}}}


async def _answer(caller: Caller, result: Result, wait: float) -> Response:
    if wait:
        result = await caller.team.wait(result.run_id, wait)
    return data(result, 202 if result.status == "running" else 200, location=f"/v1/runs/{result.run_id}")


@router.post("/runs", **gives(Result, 202, 200))
async def start_run(
    caller: Who, body: shapes.Start, idempotency_key: Annotated[Name | None, Header()] = None, wait: Wait = 0
) -> Response:
    """The run is on the disk before the answer comes. Requests with the same `Idempotency-Key` are one run."""
    run_id = await caller.start(body.name, body.input, idempotency_key, body.session, body.sources)
    is_repeat = idempotency_key and not wait
    result = await caller.team.result(run_id) if is_repeat else Result(run_id=run_id, status="running")
    return await _answer(caller, result, wait)


_RAW = {"requestBody": {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}}


@router.put("/files/{name}", openapi_extra=_RAW, **gives(shapes.File, 201))
async def send_file(caller: Who, name: str, request: Request) -> Response:
    """Keep the body as a file, which your runs can name in `sources`."""
    return data(shapes.File(await caller.upload(name, request.stream())), 201)


@router.get("/runs", **gives(shapes.Runs))
async def list_runs(
    caller: Who,
    status: Status | None = None,
    name: str | None = None,
    user: str | None = None,
    session: str | None = None,
    before: str | None = None,
    limit: Limit = 50,
) -> Response:
    found = await caller.runs(limit + 1, user, status=status, name=name, session=session, before=before)
    return data(shapes.Runs(found[:limit], found[limit - 1].run_id if found[limit:] else None))


@router.get("/runs/{run_id}", **gives(Result))
async def read_run(caller: Who, run_id: str, wait: Wait = 0) -> Response:
    await caller.run(run_id)
    return data(await (caller.team.wait(run_id, wait) if wait else caller.team.result(run_id)))


@router.get("/runs/{run_id}/trace", **gives(list[TaskTrace]))
async def read_trace(caller: Who, run_id: str) -> Response:
    await caller.run(run_id)
    return data(list((await caller.team.trace(run_id)).tasks.values()))


@router.get("/runs/{run_id}/dossier", **_content("text/markdown"))
async def read_dossier(caller: Who, run_id: str) -> Response:
    await caller.run(run_id)
    return Response(await caller.team.dossier(run_id), media_type="text/markdown")


@router.get("/runs/{run_id}/audit", **gives(list[audit.Act]))
async def audit_run(caller: Who, run_id: str) -> Response:
    """Each call that an agent made for the run's user, and each person's decision."""
    run = await caller.run(run_id)
    return data(audit.of_run(await caller.team.trace(run_id), run_id, run.user))


@router.get("/runs/{run_id}/events", **_content("text/event-stream"))
async def follow_run(caller: Who, run_id: str, last_event_id: Annotated[int, Header(ge=0, le=LARGEST)] = 0) -> Response:
    """Each journal record as a `record` event, and a `result` whenever the run waits or has ended."""
    await caller.require_stream(run_id)

    async def events() -> AsyncIterator[bytes]:
        async for news in caller.follow(run_id, last_event_id):
            if isinstance(news, Result):
                yield b"event: result\ndata: %b\n\n" % encode(news)
            else:
                told = ({"task": r.task, "key": r.key, "kind": r.kind, "at": r.at, "value": r.value} for r in news)
                lines = (
                    b"id: %d\nevent: record\ndata: %b\n\n" % (r.id, encode(t)) for r, t in zip(news, told, strict=True)
                )
                yield b"".join(lines) or b":\n\n"

    return stream(events())


def stream(events: AsyncIterator[bytes]) -> Response:
    return StreamingResponse(events, media_type="text/event-stream", headers={"x-accel-buffering": "no"})


@router.post("/runs/{run_id}/cancel", **gives(Result, 202, 200))
async def cancel_run(caller: Who, run_id: str, wait: Wait = 0) -> Response:
    """Stop a run and undo its effects."""
    return await _answer(caller, await caller.cancel(run_id), wait)


@router.post("/runs/{run_id}/override", **gives(Result))
async def override_run(caller: Who, run_id: str, body: shapes.Override) -> Response:
    """Replace the result of a run that has ended."""
    return data(await caller.override(run_id, body.output, body.reason))


@router.post("/runs/{run_id}/revise", **gives(Result, 202, 200))
async def revise_run(caller: Who, run_id: str, body: shapes.Revision, wait: Wait = 0) -> Response:
    """Give a step another output, and run what follows it again, as a new run."""
    return await _answer(caller, await caller.revise(run_id, body.step, body.output, body.reason, body.effects), wait)


@router.post("/events", **gives(Result, 202, 200))
async def publish_event(caller: Who, body: shapes.Publication, wait: Wait = 0) -> Response:
    result = await caller.publish(body.topic, body.payload, id=body.id, key=body.key, session=body.session)
    return await _answer(caller, result, wait)


@router.get("/reviews", **gives(list[Review]))
async def list_reviews(caller: Who, limit: Limit = 50, offset: Position = None) -> Response:
    """The open reviews, oldest first."""
    return data(await caller.reviews(limit, offset or 0))


@router.get("/reviews/{review_id}", **gives(Review))
async def read_review(caller: Who, review_id: str) -> Response:
    return data(await caller.review(review_id))


@router.post("/reviews/{review_id}/approve", **gives(Result, 202, 200))
async def approve(caller: Who, review_id: str, body: shapes.Approval | None = None, wait: Wait = 0) -> Response:
    body = body or shapes.Approval()
    if body.args is not None and body.output is not None:
        raise InputError(["output: give `args` or `output`, not both"])
    value = body.output if body.args is None else body.args
    result = await caller.decide(review_id, "approve", True, value, body.reason, body.accept_changes)
    return await _answer(caller, result, wait)


@router.post("/reviews/{review_id}/reject", **gives(Result, 202, 200))
async def reject(caller: Who, review_id: str, body: shapes.Rejection | None = None, wait: Wait = 0) -> Response:
    body = body or shapes.Rejection()
    return await _answer(
        caller, await caller.decide(review_id, "reject", False, None, body.reason, body.accept_changes), wait
    )


@router.post("/reviews/{review_id}/settle", **gives(Result, 202, 200))
async def settle(caller: Who, review_id: str, body: shapes.Settlement, wait: Wait = 0) -> Response:
    """Say whether an effect in doubt happened."""
    result = await caller.decide(review_id, "settle", body.happened, body.result, body.reason, body.accept_changes)
    return await _answer(caller, result, wait)


@router.get("/alerts", **gives(list[Alert]))
async def list_alerts(caller: Who, limit: Limit = 50, before: Position = None) -> Response:
    return data(await caller.alerts(limit, before))


@router.get("/corrections", **gives(list[Correction]))
async def list_corrections(caller: Who, contract: str | None = None, limit: Limit = 50) -> Response:
    await caller.require("correct")
    return data(await caller.team.corrections(contract, user=caller.only, limit=limit))


@router.get("/registry", **gives(list[Listing]))
async def read_registry(caller: Who) -> Response:
    return data(await caller.registry())


@router.get("/audit", **gives(list[audit.Act]))
async def read_audit(caller: Who, limit: Limit = 50, before: Position = None, who: str | None = None) -> Response:
    return data(await caller.trail(limit, before, who))


@router.get("/keys", **gives(list[Key]))
async def list_keys(caller: Who) -> Response:
    await caller.require("keys")
    return data(await caller.service.keys.listed())


@router.post("/keys", **gives(NewKey, 201))
async def create_key(caller: Who, body: shapes.KeyRequest) -> Response:
    return data(await caller.create_key(body.user, body.role, body.budget), 201)


@router.delete("/keys/{key_id}", status_code=204)
async def revoke_key(caller: Who, key_id: str) -> Response:
    await caller.revoke_key(key_id)
    return Response(status_code=204)


@router.get("/openapi.json", include_in_schema=False)
async def read_description(request: Request) -> Response:
    return data(request.app.openapi())


probes = APIRouter(generate_unique_id_function=lambda route: route.name)


@probes.get("/health", **gives(dict[str, str]))
async def health() -> Response:
    return data({"status": "alive"})


@probes.get("/ready", **gives(dict[str, str]))
async def ready(request: Request) -> Response:
    service = request.app.state.service
    if service.draining:
        raise Refusal(503, "the server is shutting down")
    try:
        await service.team.query(lambda tx: tx.execute("SELECT 1 FROM migrations"))
    except StoreError:  # its message names the store, and this route needs no key
        raise Refusal(503, "the store does not answer") from None
    return data({"status": "ready"})


@probes.get("/metrics", **_content("text/plain"))
async def metrics(caller: Who, request: Request) -> Response:
    """For Prometheus."""
    await caller.require("metrics")
    return Response(await request.app.state.metrics.text(), media_type=CONTENT_TYPE)
