"""Refusals, as problem documents (RFC 9457)."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from catherd.flow.corrections import OwnRequestError
from catherd.spec.errors import InputError, NotFoundError, StoreError, dotted

MEDIA_TYPE = "application/problem+json"


class FieldProblem(msgspec.Struct):
    path: str
    message: str


class Problem(msgspec.Struct):
    title: str
    status: int
    detail: str
    errors: list[FieldProblem] = []


class Refusal(HTTPException):
    def __init__(self, status: int, detail: str, retry_after: int | None = None) -> None:
        headers = {"retry-after": str(retry_after)} if retry_after else {}
        super().__init__(status, detail, headers | ({"www-authenticate": "Bearer"} if status == 401 else {}))


def problem(error: Exception) -> Problem:
    if isinstance(error, RequestValidationError):
        error = InputError([_located(each) for each in error.errors()[:10]])
    if isinstance(error, InputError):
        return _made(422, str(error), [FieldProblem(*text.partition(": ")[::2]) for text in error.problems])
    if isinstance(error, HTTPException):
        return _made(error.status_code, error.detail)
    statuses = ((NotFoundError, 404), (OwnRequestError, 403), (StoreError, 503))
    return _made(next((status for kind, status in statuses if isinstance(error, kind)), 409), str(error))


def document(error: Exception) -> Response:
    found = problem(error)
    return Response(msgspec.json.encode(found), found.status, getattr(error, "headers", None), MEDIA_TYPE)


def _made(status: int, detail: str, errors: Sequence[FieldProblem] = ()) -> Problem:
    return Problem(HTTPStatus(status).phrase, status, detail, list(errors))


def _located(error: Mapping[str, object]) -> str:
    place: tuple[str | int, ...] = error["loc"]  # type: ignore[assignment]
    return f"{dotted(place[1:] or place)}: {error['msg']}"
