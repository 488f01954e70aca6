"""A team as an A2A agent. Each contract and workflow is a skill, and each A2A task is a run."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from a2a.helpers import new_text_message
from a2a.server.request_handlers import RequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.types import a2a_pb2 as wire
from a2a.utils import errors
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from starlette.applications import Starlette

from catherd import __version__
from catherd.flow.runs import Result
from catherd.protocols import hosting
from catherd.spec.contract import Contract
from catherd.spec.errors import NotFoundError, UsageError, unknown
from catherd.team import Team
from catherd.tools.a2a import JSON, SKILL, TEXT, as_part, value_of

_STATES = {
    "running": wire.TASK_STATE_WORKING,
    "waiting": wire.TASK_STATE_WORKING,  # for a person here, so there is nothing that the caller could add
    "succeeded": wire.TASK_STATE_COMPLETED,
    "failed": wire.TASK_STATE_FAILED,
    "cancelled": wire.TASK_STATE_CANCELED,
}


def app(team: Team, url: str, names: tuple[str, ...] = (), user: str = "a2a") -> Any:
    """An ASGI application that callers reach at `url`. Keep the team open and working while it runs."""
    contracts, token = hosting.offered(team, names), team.env.get(hosting.TOKEN)
    card = wire.AgentCard(
        name=team.folder.name,
        description=f"Send a skill's input as data, with the skill's id as `{SKILL}` in the message's metadata.",
        version=__version__,
        supported_interfaces=[wire.AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=wire.AgentCapabilities(streaming=False),
        default_input_modes=[JSON, TEXT],
        default_output_modes=[JSON, TEXT],
        skills=[
            wire.AgentSkill(id=name, name=name, description=hosting.description(name, each), tags=["contract"])
            for name, each in contracts.items()
        ],
    )
    if token:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(_Runs(team, contracts, user), "/")]
    return hosting.Door(Starlette(routes=routes), token, (AGENT_CARD_WELL_KNOWN_PATH,))


class _Runs(RequestHandler):
    """The team's store is the only record of tasks, so they outlast this process."""

    def __init__(self, team: Team, contracts: dict[str, Contract], user: str) -> None:
        self._team, self._contracts, self._user = team, contracts, user

    async def on_message_send(self, params: wire.SendMessageRequest, context: Any) -> wire.Task:
        message, team = params.message, self._team
        if message.task_id:
            raise errors.UnsupportedOperationError("a task takes no further message; start a new one")
        if not message.message_id or not message.parts:
            raise errors.InvalidParamsError("a message needs a messageId and a part")
        named = [str(each[SKILL]) for each in (message.metadata, params.metadata) if SKILL in each]
        name = next(iter(named or (self._contracts if len(self._contracts) == 1 else ())), "")
        if name not in self._contracts:
            raise errors.InvalidParamsError(f"in the metadata `{SKILL}`: " + unknown("skill", name, self._contracts))
        with _translated():
            value = value_of(message.parts, self._contracts[name].input)
            # A message that is sent again finds its run.
            run_id = await team.submit(name, value, user=self._user, key=message.message_id)
            wait = team.result if params.configuration.return_immediately else team.resume
            return _as_task(await asyncio.shield(wait(run_id)))

    async def on_get_task(self, params: wire.GetTaskRequest, context: Any) -> wire.Task:
        with _translated():
            return _as_task((await hosting.own_run(self._team, params.id, self._user, self._contracts))[1])

    async def on_cancel_task(self, params: wire.CancelTaskRequest, context: Any) -> wire.Task:
        with _translated():
            _, result = await hosting.own_run(self._team, params.id, self._user, self._contracts)
            if result.status in ("succeeded", "failed"):
                raise errors.TaskNotCancelableError
            return _as_task(await self._team.cancel(result.run_id, by=self._user))

    async def _unsupported(self, params: Any, context: Any) -> NoReturn:
        raise errors.UnsupportedOperationError

    async def _no_stream(self, params: Any, context: Any) -> AsyncGenerator[Any]:
        yield await self._unsupported(params, context)

    async def _no_push(self, params: Any, context: Any) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_list_tasks = on_get_extended_agent_card = _unsupported
    on_message_send_stream = on_subscribe_to_task = _no_stream
    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except NotFoundError:
        raise errors.TaskNotFoundError from None
    except (UsageError, ValueError) as error:
        raise errors.InvalidParamsError(str(error)) from None


def _as_task(result: Result) -> wire.Task:
    task = wire.Task(id=result.run_id, context_id=result.run_id, status=wire.TaskStatus(state=_STATES[result.status]))
    task.metadata.update({"status": result.status, "basis": result.basis})
    if result.status == "succeeded":
        task.artifacts.add(artifact_id="output", name="output", parts=[as_part(result.output)])
    elif result.status != "running":
        task.status.message.CopyFrom(new_text_message(hosting.unfinished(result), task_id=task.id, context_id=task.id))
    return task
