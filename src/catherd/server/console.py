"""The console's pages."""

import hmac
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any, Literal, get_args

from fastapi import APIRouter, Depends, Query
from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from catherd.flow.revision import EffectsError
from catherd.flow.runs import Status
from catherd.harness.messages import Review
from catherd.harness.notices import level_of
from catherd.insight import overview
from catherd.insight.load import STATES, load
from catherd.server import drawing
from catherd.server.api import Position, Who, stream
from catherd.server.caller import Caller
from catherd.server.forms import Form
from catherd.server.guard import cookie_name
from catherd.server.keys import SIGN_IN, form_token
from catherd.server.pages import render
from catherd.server.problems import Refusal, problem
from catherd.server.story import Story
from catherd.spec.agent import Agent
from catherd.spec.errors import InputError, NotFoundError, UsageError
from catherd.spec.values import digest

PAGE = 50
WINDOWS = {"hour": 3600, "day": 86400, "week": 7 * 86400}


async def _count_inbox(request: Request) -> None:
    if caller := getattr(request.state, "caller", None):
        request.state.inbox = await caller.team.query(lambda tx: overview.count_reviews(tx, caller.only))


async def _sent(request: Request) -> AsyncIterator[FormData]:
    async with request.form(max_part_size=request.app.state.service.settings.max_body) as form:
        expected = form_token(request.cookies[cookie_name(request)])
        if not hmac.compare_digest(str(form.get("token")).encode(), expected.encode()):
            raise Refusal(403, "this form is out of date, or came from another site; load the page again")
        if any("\0" in value for value in form.values() if isinstance(value, str)):
            raise Refusal(400, "the form holds a NUL character")
        yield form


router = APIRouter(include_in_schema=False, dependencies=[Depends(_count_inbox)])
Sent = Annotated[FormData, Depends(_sent)]
Page = Annotated[int, Query(ge=0, le=10**9)]
Show = Callable[..., Response]


async def _attempt(act: Awaitable[str], show: Show) -> Response:
    """Go on to the run, or show the form again with what was typed and what is wrong with it."""
    try:
        return RedirectResponse(f"/runs/{await act}", 303)
    except UsageError as error:
        return show((found := problem(error)).status, problem=found, ask_effects=isinstance(error, EffectsError))


def _text(form: FormData, name: str) -> str | None:
    return str(form.get(name) or "").strip() or None


@router.get("/sign-in")
async def sign_in_page(request: Request) -> Response:
    return render(request, "sign_in")


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    service = request.app.state.service
    async with request.form() as form:
        key, after = await service.keys.find(_text(form, "key") or ""), _text(form, "next") or ""
    service.pace(request, key)
    if key is None:
        return render(request, "sign_in", 401, wrong=True)
    await Caller(service, key).note("sign in")
    response = RedirectResponse(after if re.fullmatch(r"(/[\w-]+)+", after) else "/", 303)
    is_secure = request.url.scheme == "https" or service.team.env.get("CATHERD_URL", "").startswith("https:")
    secret = await service.keys.sign_in(key)
    response.set_cookie(cookie_name(request), secret, SIGN_IN, secure=is_secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
async def sign_out(request: Request, caller: Who, _: Sent) -> Response:
    await caller.service.keys.sign_out(request.cookies[cookie_name(request)])
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(cookie_name(request))
    return response


@router.get("/")
async def runs(
    request: Request, caller: Who, status: Status | Literal[""] = "", name: str = "", user: str = "", before: str = ""
) -> Response:
    found = await caller.runs(PAGE + 1, user or None, status=status or None, name=name or None, before=before or None)
    names = caller.team.definition.runnable if caller.only is None else caller.startable
    return render(request, "runs", runs=found[:PAGE], more=bool(found[PAGE:]), statuses=get_args(Status), names=names)


@router.get("/runs/{run_id}")
async def run(request: Request, caller: Who, run_id: str, page: Page = 0) -> Response:
    summary = await caller.run(run_id)
    result, records = await caller.team.result(run_id), await caller.team.records(run_id)
    story = Story(records, caller.team.definition, summary, page)
    corrections = await caller.team.corrections(run_id=run_id)
    return render(request, "run", run=summary, result=result, story=story, corrections=corrections)


@router.get("/runs/{run_id}/changes")
async def changes(caller: Who, run_id: str, after: Position = None) -> Response:
    await caller.require_stream(run_id)
    return stream(b"data: changed\n\n" if news else b":\n\n" async for news in caller.follow(run_id, after or 0))


@router.get("/runs/{run_id}/dossier")
async def dossier(caller: Who, run_id: str) -> Response:
    await caller.run(run_id)
    return Response(await caller.team.dossier(run_id), media_type="text/plain")


@router.post("/runs/{run_id}/cancel")
async def cancel(caller: Who, run_id: str, _: Sent) -> Response:
    return RedirectResponse(f"/runs/{(await caller.cancel(run_id)).run_id}", 303)


async def _correcting(request: Request, caller: Caller, run_id: str, step: str) -> tuple[Form, Show]:
    await caller.require_correction(run_id, step)
    summary, task = await caller.run(run_id), (await caller.team.trace(run_id)).tasks.get(step)
    if task is None:
        raise NotFoundError("the run has no such step")
    was = (task.report and task.report.output) if step else (await caller.team.result(run_id)).output
    known = caller.team.definition.runnable.get(task.contract)
    form = Form(known[0].output.json if known else None, "output", was)
    return form, lambda status=200, **more: render(
        request, "correct", status, run=summary, step=step, form=form, **more
    )


@router.get("/runs/{run_id}/correct")
async def correction_page(request: Request, caller: Who, run_id: str, step: str = "") -> Response:
    return (await _correcting(request, caller, run_id, step))[1]()


@router.post("/runs/{run_id}/correct")
async def correct(request: Request, caller: Who, run_id: str, sent: Sent, step: str = "") -> Response:
    form, show = await _correcting(request, caller, run_id, step)
    reason, effects = _text(sent, "reason") or "", _text(sent, "effects")

    async def act() -> str:
        if step:
            return (await caller.revise(run_id, step, form.read(sent), reason, effects)).run_id  # type: ignore[arg-type]
        return (await caller.override(run_id, form.read(sent), reason)).run_id

    return await _attempt(act(), lambda status, **more: show(status, reason=reason, effects=effects, **more))


@router.get("/start")
async def startable(request: Request, caller: Who) -> Response:
    runnable = caller.team.definition.runnable
    names = sorted(caller.startable, key=lambda name: name not in caller.team.definition.workflows)
    return render(request, "startable", choices={name: runnable[name] for name in names})


async def _starting(request: Request, caller: Caller, name: str) -> tuple[Form, list[str], Show]:
    await caller.require_start(name)
    definition = caller.team.definition
    contract, handlers = definition.runnable[name][0], definition.reachable(name)
    sources = sorted({s for c, h in handlers if isinstance(h, Agent) for s in definition.granted_sources(h, c)})
    form, key = Form(contract.input.json, "input"), secrets.token_hex()
    about = {"name": name, "contract": contract, "form": form, "sources": sources, "key": key}
    return form, sources, lambda status=200, **more: render(request, "start", status, **about, **more)


@router.get("/start/{name}")
async def start_page(request: Request, caller: Who, name: str) -> Response:
    return (await _starting(request, caller, name))[2]()


@router.post("/start/{name}")
async def start(request: Request, caller: Who, name: str, sent: Sent) -> Response:
    form, sources, show = await _starting(request, caller, name)

    async def chunks(file: UploadFile) -> AsyncIterator[bytes]:
        while chunk := await file.read(1 << 20):
            yield chunk

    async def act() -> str:
        value, files = form.read(sent), dict[str, list[str]]()
        for source in sources:
            for file in sent.getlist(f"source:{source}"):
                if isinstance(file, UploadFile) and file.filename:
                    files.setdefault(source, []).append(await caller.upload(file.filename, chunks(file)))
        # The page's key makes a double click one run, and going back to change the input another.
        return await caller.start(name, value, f"console:{digest(_text(sent, 'key'), value, files)}", None, files)

    return await _attempt(act(), show)


@router.get("/reviews")
async def reviews(request: Request, caller: Who, page: Page = 0) -> Response:
    found = await caller.reviews(PAGE + 1, page * PAGE)
    return render(request, "reviews", reviews=found[:PAGE], more=bool(found[PAGE:]), page=page, level=level_of)


async def _reviewing(request: Request, caller: Caller, review_id: str) -> tuple[Review, Form, Show]:
    review = await caller.review(review_id)
    root = {"approval": "args", "escalation": "output", "in_doubt": "result"}[review.kind]
    form = Form(review.schema, root, None if review.kind == "in_doubt" else review.args)
    about = {
        "review": review,
        "level": level_of(review),
        "form": form,
        "run": await caller.run(review.run_id),
        "is_open": any(other.id == review.id for other in (await caller.team.result(review.run_id)).reviews),
        "may_decide": await caller.may_decide(review),
        "dossier": await caller.team.dossier(review.run_id),
    }
    return review, form, lambda status=200, **more: render(request, "review", status, **about, **more)


@router.get("/reviews/{review_id}")
async def review_page(request: Request, caller: Who, review_id: str) -> Response:
    return (await _reviewing(request, caller, review_id))[2]()


@router.post("/reviews/{review_id}")
async def decide(request: Request, caller: Who, review_id: str, sent: Sent) -> Response:
    review, form, show = await _reviewing(request, caller, review_id)
    yes, reason = sent.get("answer") == "yes", _text(sent, "reason")

    async def act() -> str:
        if sent.get("answer") not in ("yes", "no"):
            raise InputError(["answer: should be yes or no"])
        value = form.read(sent) if yes else None
        if review.kind == "approval" and isinstance(value, dict):
            value = dict.fromkeys(review.args) | value  # an emptied field must not keep its old value unseen
        is_edited = review.kind == "in_doubt" or digest(value) != digest(review.args)
        verb = "settle" if review.kind == "in_doubt" else "approve" if yes else "reject"
        accept = "accept_changes" in sent
        return (await caller.decide(review_id, verb, yes, value if is_edited else None, reason, accept)).run_id

    return await _attempt(act(), lambda status, **more: show(status, reason=reason, **more))


@router.get("/alerts")
async def alerts(request: Request, caller: Who, before: Position = None) -> Response:
    found = await caller.alerts(PAGE + 1, before)
    return render(request, "alerts", alerts=found[:PAGE], more=bool(found[PAGE:]))


@router.get("/agents")
async def agents(request: Request, caller: Who) -> Response:
    tasks = (await caller.team.query(load)).tasks
    return render(request, "agents", agents=await caller.registry(), tasks=tasks, states=STATES)


@router.get("/team")
async def team(request: Request, caller: Who) -> Response:
    nodes, edges = caller.graph()
    return render(request, "team", drawing=drawing.lay_out(nodes, edges), edges=edges)


@router.get("/charts")
async def charts(request: Request, caller: Who, last: Literal["hour", "day", "week"] = "hour") -> Response:
    await caller.require("metrics")
    found: Any = await caller.service.planes(WINDOWS[last])
    return render(request, "charts", found=found, chart=drawing.chart, windows=WINDOWS, last=last)


@router.get("/audit")
async def audit(request: Request, caller: Who, before: Position = None, who: str = "") -> Response:
    found = await caller.trail(PAGE + 1, before, who or None)
    return render(request, "audit", acts=found[:PAGE], more=bool(found[PAGE:]))
