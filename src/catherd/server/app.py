"""The ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.staticfiles import StaticFiles

from catherd.insight.metrics import Metrics
from catherd.server import api, console, pages, problems, shapes
from catherd.server.guard import Guard, is_api
from catherd.server.service import Service, Settings
from catherd.spec.errors import CatherdError
from catherd.team import Team


def create_app(team: Team, settings: Settings | None = None, *, worker: bool = True) -> FastAPI:
    """The API and the console of a team. With `worker`, this process also works on the runs."""
    service = Service(team, settings or Settings())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with team.working() if worker else team:
            yield

    app = FastAPI(
        lifespan=lifespan,
        openapi_url=None,
        redirect_slashes=False,
        # FastAPI's own would export refused input wherever a tool's code had set OpenTelemetry up.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.service, app.state.metrics = service, Metrics(team)
    app.openapi = cache(lambda: shapes.describe(app))  # type: ignore[method-assign]
    for router in (api.router, api.probes, console.router):
        app.include_router(router)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (CatherdError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _handle)
    app.add_middleware(Guard, service=service, refuse=_refuse)
    return app


def _refuse(request: Request, error: Exception) -> Response:
    if is_api(request):
        return problems.document(error)
    found = problems.problem(error)
    return pages.render(request, "problem", found.status, problem=found)


async def _handle(request: Request, error: Exception) -> Response:
    return _refuse(request, error)
