"""An A2A agent as the handler of a contract, through the A2A SDK."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import httpx
from a2a.client import A2ACardResolver, Client, ClientConfig, ClientFactory
from a2a.helpers import get_data_parts, get_text_parts, new_data_part, new_text_part
from a2a.types import a2a_pb2 as wire
from a2a.utils import errors

from catherd.spec.errors import NotDone
from catherd.spec.schema import Schema
from catherd.spec.values import as_text, brief, decode, lenient

JSON, TEXT, SKILL = "application/json", "text/plain", "skill"
EXACT = 2**53  # A2A's data holds every number as a double
MAX_REPLY = 16_000_000
_AT_WORK = (wire.TASK_STATE_SUBMITTED, wire.TASK_STATE_WORKING)
_REFUSALS = (
    *(errors.InvalidParamsError, errors.InvalidRequestError, errors.ContentTypeNotSupportedError),
    *(errors.UnsupportedOperationError, errors.MethodNotFoundError, errors.VersionNotSupportedError),
)


class Ended(Exception):
    """The remote task has ended with no output. Its code is that of the failure here."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def as_part(value: Any) -> wire.Part:
    value = decode(lenient(value))
    if isinstance(value, str):
        return new_text_part(value, TEXT)
    return new_data_part(value, JSON) if _is_exact(value) else new_text_part(as_text(value), JSON)


def value_of(parts: Sequence[wire.Part], wanted: Schema) -> Any:
    """The last data, or else the text: as it is where text is wanted, as JSON where it is that, or as the one field."""
    if data := get_data_parts(parts):
        return _with_integers(data[-1])
    text = "\n".join(get_text_parts(parts))
    if wanted.json.get("type") == "string":
        return text
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict) or not wanted.is_object:
            return value
    fields = wanted.json.get("properties", {})
    only = wanted.json.get("required") or list(fields)
    return {only[0]: text} if len(only) == 1 and fields.get(only[0], {}).get("type") == "string" else text


async def ask(
    url: str, headers: Mapping[str, str], skill: str, objective: str, value: Any, wanted: Schema, message_id: str
) -> Any:
    """Give the agent one task and wait for its end. Raises NotDone where the agent cannot have taken it."""
    hooks = {"request": [_keeping_to(httpx.URL(url))], "response": [_limited]}
    async with httpx.AsyncClient(
        headers={**headers, "Accept-Encoding": "identity"}, timeout=httpx.Timeout(None, connect=30), event_hooks=hooks
    ) as http:
        try:
            card = await A2ACardResolver(http, url).get_agent_card()
            config = ClientConfig(False, True, http, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"])
            client = ClientFactory(config).create(card)
        except Exception as error:
            raise NotDone(f"cannot read the agent's card: {_reason(error)}") from None
        if card.default_input_modes and JSON not in card.default_input_modes:
            parts = [new_text_part("\n".join(filter(None, (objective, as_text(value)))), TEXT)]
        else:
            parts = [as_part(value)]
        message = wire.Message(message_id=message_id, role=wire.ROLE_USER, parts=parts)
        message.metadata.update({SKILL: skill, "objective": objective})
        try:
            [reply] = [each async for each in client.send_message(wire.SendMessageRequest(message=message))]
        except Exception as error:
            status = getattr(getattr(error.__cause__, "response", None), "status_code", 0)
            is_refusal = isinstance(error, (NotDone, *_REFUSALS)) or isinstance(error.__cause__, httpx.ConnectError)
            raise (NotDone if is_refusal or status in (401, 403, 404, 413, 429) else OSError)(_reason(error)) from None
        if reply.HasField("message"):
            return value_of(reply.message.parts, wanted)
        return _output(await _awaited(client, reply.task), wanted)


async def _awaited(client: Client, task: wire.Task) -> wire.Task:
    pause, misses = 0.02, 0
    try:
        while task.status.state in _AT_WORK:
            await asyncio.sleep(pause := min(pause * 1.5, 2.0))
            try:
                task, misses = await client.get_task(wire.GetTaskRequest(id=task.id)), 0
            except errors.A2AError as error:  # it may only be restarting
                if (misses := misses + 1) > 10:
                    raise OSError(_reason(error)) from None
    except asyncio.CancelledError:
        with suppress(Exception):
            await asyncio.wait_for(client.cancel_task(wire.CancelTaskRequest(id=task.id)), 5)
        raise
    return task


def _output(task: wire.Task, wanted: Schema) -> Any:
    state, said = task.status.state, task.status.message.parts
    if state == wire.TASK_STATE_COMPLETED:
        return value_of([part for artifact in task.artifacts for part in artifact.parts] or said, wanted)
    codes = {wire.TASK_STATE_REJECTED: "declined", wire.TASK_STATE_INPUT_REQUIRED: "missing_information"}
    how = wire.TaskState.Name(state).removeprefix("TASK_STATE_").lower()
    raise Ended(
        codes.get(state, "agent_error"), f"the A2A task ended as {how}: {brief(' '.join(get_text_parts(said)), 1000)}"
    )


def _keeping_to(url: httpx.URL) -> Any:
    async def check(request: httpx.Request) -> None:
        """A card names where to call, and must not lead the task and the headers somewhere else."""
        to = request.url
        if (to.scheme, to.host, to.port) != (url.scheme, url.host, url.port):
            raise NotDone(f"its card points to {to.scheme}://{to.netloc.decode()}, which is not the declared address")

    return check


async def _limited(response: httpx.Response) -> None:
    if int(response.headers.get("content-length", 0)) > MAX_REPLY:
        raise OSError(f"its reply is over {MAX_REPLY:,} bytes")


def _reason(error: Exception) -> str:
    """An HTTP client's own text is left out, as it can hold an address with a key in it."""
    if isinstance(cause := error.__cause__, httpx.HTTPStatusError):
        return f"it answered {cause.response.status_code}"
    return type(cause).__name__ if isinstance(cause, httpx.HTTPError) else brief(str(error), 1000)


def _is_exact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_exact, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, int) or abs(value) <= EXACT


def _with_integers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= EXACT else value
