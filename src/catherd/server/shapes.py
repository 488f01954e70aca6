"""What the API takes and gives, and its OpenAPI description."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, Literal

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import Response

from catherd import __version__
from catherd.flow.runs import Summary
from catherd.server.problems import MEDIA_TYPE, Problem, Refusal
from catherd.spec.errors import InputError
from catherd.spec.fields import Listed
from catherd.spec.text import read_unique
from catherd.spec.values import MAX_DEPTH, plain

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]+$")]
Reason = Annotated[str, Field(min_length=1, max_length=4000)]
_gives: list[Any] = [Problem]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(Body):
    name: Name = Field(description="A contract or a workflow.")
    input: Any = None
    session: Name | None = None
    sources: dict[Name, Annotated[list[str], Field(min_length=1, max_length=1000), Listed]] = Field(
        default={}, description="For each source to replace, the ids of files sent to /v1/files."
    )


class Publication(Body):
    topic: Name
    payload: Any = None
    id: Name | None = Field(default=None, description="Events with the same id are one event.")
    key: Name | None = Field(default=None, description="Events with the same key are handled in order.")
    session: Name | None = None


class Rejection(Body):
    reason: Reason | None = None
    accept_changes: bool = False


class Approval(Rejection):
    args: dict[str, Any] | None = Field(default=None, description="The arguments to change before a call runs.")
    output: Any = Field(default=None, description="The output of a paused or escalated task.")


class Settlement(Rejection):
    happened: bool
    result: Any = None


class Override(Body):
    output: Any
    reason: Reason


class Revision(Override):
    step: Annotated[str, Field(min_length=1, max_length=2000)]
    effects: Literal["keep", "redo"] | None = None


class KeyRequest(Body):
    user: Name
    role: Name
    budget: dict[str, Any] | None = None


class Runs(msgspec.Struct):
    runs: list[Summary]
    next: str | None  # pass it as `before`


class File(msgspec.Struct):
    id: str


def data(value: Any, status: int = 200, **headers: str) -> Response:
    return Response(msgspec.json.encode(value), status, headers, "application/json")


def gives(kind: Any, *statuses: int) -> dict[str, Any]:
    """The options that describe a route's answer. `describe` puts the schema in the place of its number."""
    _gives.append(kind)
    answer = {"description": "Done", "content": {"application/json": {"x-gives": len(_gives) - 1}}}
    return {"status_code": (statuses or [200])[0], "responses": dict.fromkeys(statuses or [200], answer)}


def read_json(text: str | bytes, name: str, most: int) -> Any:
    try:
        value = read_unique(text)
    except RecursionError:
        raise InputError([f"{name}: is nested more than {MAX_DEPTH} levels deep"]) from None
    except ValueError as error:
        raise InputError([f"{name}: is not valid JSON ({error})"]) from None
    try:
        return plain(value, most)
    except ValueError as error:
        raise InputError([f"{name}: {error}"]) from None


class _Parsed(Request):
    value: Any
    raw: bytes

    async def body(self) -> bytes:
        return self.raw

    async def json(self) -> Any:
        return self.value


class StrictRoute(APIRoute):
    """Reads a body by catherd's own rules for values, before any model of it is built."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            parsed = _Parsed(request.scope, request.receive)
            parsed.raw = await request.body()
            if parsed.raw:
                if request.headers.get("content-type", "").partition(";")[0].strip() != "application/json":
                    raise Refusal(415, "send the body as `Content-Type: application/json`")
                parsed.value = read_json(parsed.raw, "body", request.state.caller.service.settings.max_body)
            return await handle(parsed)

        return handler if self.body_field else handle


def describe(app: FastAPI) -> dict[str, Any]:
    described = get_openapi(title="catherd", version=__version__, routes=app.routes)
    schemas, components = msgspec.json.schema_components(_gives, ref_template="#/components/schemas/{name}")
    refusal = {"description": "A refusal", "content": {MEDIA_TYPE: {"schema": schemas[0]}}}
    for path, operations in described["paths"].items():
        for operation in operations.values():
            answers = operation["responses"]
            answers.pop("422", None)
            for content in (each for answer in answers.values() for each in answer.get("content", {}).values()):
                if "x-gives" in content:
                    content["schema"] = schemas[content.pop("x-gives")]
            answers |= {"4XX": refusal, "503": refusal}
            operation["security"] = [] if path in ("/health", "/ready") else [{"key": []}]
    own = {name: schema for name, schema in described["components"]["schemas"].items() if "ValidationError" not in name}
    described["components"] = {
        "schemas": own | components,
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return described
