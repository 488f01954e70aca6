"""The part of `Team` that deals with events, chats, context and the registry."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from pydantic import ValidationError

from catherd.bus.post import Post
from catherd.flow import events, registry, runs
from catherd.flow.engine import Engine
from catherd.flow.registry import Listing
from catherd.flow.revision import inherit
from catherd.flow.runs import Result
from catherd.harness import context, entries
from catherd.harness.entries import Item, Whose
from catherd.harness.messages import Message, RunMessage
from catherd.spec.agent import Agent
from catherd.spec.definition import Definition
from catherd.spec.errors import InputError, NotFoundError, UsageError
from catherd.spec.fields import NAME, seconds
from catherd.spec.graph import Graph, graph
from catherd.spec.guards import guarded
from catherd.spec.limits import SIZE
from catherd.spec.roles import CHAT
from catherd.spec.together import is_version
from catherd.spec.values import plain

RESENDS = "resends"


class DeadLetter(msgspec.Struct):
    id: str
    at: float
    reason: str
    user: str
    origin: str  # the run that first left it unhandled
    message: Message


class Together:
    definition: Definition
    env: Mapping[str, str]
    run: Callable[..., Awaitable[Result]]

    if TYPE_CHECKING:

        def opened(self) -> AbstractAsyncContextManager[Engine]: ...
        async def _prepare(self, request: RunMessage, options: Any) -> RunMessage: ...

    async def chat(self, agent: str, message: str, *, session: str, **options: Any) -> Result:
        """One turn of a conversation. The turns of a session are runs, and take place in order."""
        return await self.run(f"{CHAT}:{agent}", {"message": message}, session=session, **options)

    async def publish(
        self,
        topic: str,
        payload: Any = None,
        *,
        id: str | None = None,
        key: str | None = None,
        wait: bool = True,
        **options: Any,
    ) -> Result:
        """Send an event in from outside. It is a run, which covers the tasks of its subscribers.

        Events with one `id` are one event, and those with one `key` reach each subscriber in order. With `wait`, the
        runs whose steps waited for the event are carried on too.
        """
        try:
            payload = guarded(
                self.definition.guards, "input", plain({} if payload is None else payload, SIZE), self.env
            )
        except ValueError as error:
            raise InputError([f"payload: {error}"]) from None
        event = Message(id=id or os.urandom(8).hex(), kind="event", topic=topic, payload=payload, hops=1)
        event.key = None if key is None else str(key)
        return await self._publish(event, id and f"event:{id}", wait, options)

    async def dead_letters(self) -> list[DeadLetter]:
        """The events that were not handled, oldest first."""
        async with self.opened() as engine:
            found = await engine.database.read(lambda tx: entries.listed(tx, events.DEAD))
        return [_letter(item) for item in found]

    async def resend(self, letter_id: str, *, wait: bool = True) -> Result:
        """Publish a dead letter again, for the subscriber that missed it."""
        async with self.opened() as engine:
            if not (item := await engine.database.read(lambda tx: entries.get(tx, events.DEAD, letter_id))):
                raise NotFoundError(f"there is no dead letter '{letter_id}'; `catherd dead-letters` lists them")
            letter = _letter(item)
            event = msgspec.structs.replace(letter.message, parent="", sender="", hops=1, deadline=None)
            options = {"user": letter.user, "session": event.session}
            result = await self._publish(event, f"resend:{letter_id}", wait, options, event.receiver and letter.origin)
            await self.discard(letter_id)
            return result

    async def discard(self, letter_id: str) -> bool:
        async with self.opened() as engine:
            return await engine.database.write(lambda tx: entries.delete(tx, events.DEAD, letter_id))

    async def put_context(
        self,
        id: str,
        value: Any,
        *,
        label: str,
        session: str,
        user: str | None = None,
        version: int = 0,
        expires: float | str | None = None,
    ) -> int:
        """Write an entry of a session's context, and give its version. To change it, name the version you read."""
        whose = Whose(None, owner := user or runs.login(), session)
        try:
            given = (
                context.session_scope(owner, session),
                whose,
                id,
                plain(value, SIZE),
                label,
                version,
                seconds(expires),
            )
        except ValueError as error:
            raise InputError([f"context: {error}"]) from None
        async with self.opened() as engine:
            if isinstance(outcome := await engine.database.write(lambda tx: context.write(tx, *given), sync=True), str):
                raise UsageError(outcome)
        return outcome

    async def context(self, session: str, *, user: str | None = None) -> list[Item]:
        scope = context.session_scope(user or runs.login(), session)
        async with self.opened() as engine:
            return await engine.database.read(lambda tx: entries.listed(tx, scope))

    def graph(self) -> Graph:
        return graph(self.definition)

    async def registry(self) -> list[Listing]:
        async with self.opened() as engine:
            return await engine.database.read(lambda tx: registry.listing(tx, self.definition))

    async def weigh(self, contract: str, weights: Mapping[str, float]) -> None:
        """Share a contract's new runs out among its agents. With no weights, all go to the first again."""
        async with self.opened() as engine:
            await engine.database.write(lambda tx: registry.weigh(tx, self.definition, contract, weights), sync=True)

    async def join(
        self,
        name: str,
        url: str,
        handles: Mapping[str, str],
        *,
        token: str | None = None,
        effect: Literal["read", "idempotent", "once"] = "once",
        lasts: float | str | None = None,
    ) -> None:
        """Add a remote agent while runs go on. With `lasts`, it has left unless it joins again in that time."""
        if not NAME.fullmatch(name) or not all(map(is_version, handles.values())):
            raise UsageError("a name is up to 64 letters, digits, `_` and `-`, and a version is numbers with dots")
        try:
            agent, span = Agent(name, url=url, token=token, effect=effect), seconds(lasts)
        except ValidationError as invalid:
            raise UsageError(invalid.errors()[0]["msg"].removeprefix("Value error, ")) from None
        except ValueError as error:
            raise UsageError(str(error)) from None
        async with self.opened() as engine:
            await engine.database.write(lambda tx: registry.join(tx, self.definition, agent, handles, span), sync=True)

    async def leave(self, name: str) -> None:
        """Take a joined agent out. It finishes the tasks that it has."""
        async with self.opened() as engine:
            await engine.database.write(lambda tx: registry.leave(tx, name), sync=True)

    async def _publish(
        self, event: Message, key: str | None, wait: bool, options: Any, origin: str | None = None
    ) -> Result:
        topic, run_id = event.topic or "", runs.new_id()
        events.valid_event(self.definition, topic, event.payload, self.env)
        request = await self._prepare(RunMessage(name=topic, input=event.payload, user="", event=event), options)
        event.run, event.session, request.resends = run_id, request.session, origin

        def create(post: Post) -> str:
            if (made := runs.create(post, self.definition, request, key)) == run_id and origin:
                _take_over(post, self.definition, origin)
            return made

        async with self.opened() as engine:
            run_id = await engine.begin(run_id, create, sync=True)
            if not wait:
                return await engine.database.read(lambda tx: runs.result(tx, run_id))
            result = await engine.drive(run_id)
            for woken in result.output["woke"] if result.output else ():
                await engine.drive(woken)
            return result


def _take_over(post: Post, definition: Definition, origin: str) -> None:
    """The resends of one run's letters hand its ledger on, so that no effect which stands happens again."""
    tx = post.tx
    tx.lock(f"resend:{origin}")
    last = latest.value if (latest := entries.get(tx, RESENDS, origin)) else origin
    if not (rows := tx.execute("SELECT finished FROM runs WHERE id = ?", last)):
        raise UsageError(f"run {last} has been removed, so what it did cannot be told; discard the letter")
    if rows[0][0] is None:
        raise UsageError(f"run {last} is still at work on an event of the same run; let it end first")
    inherit(post, definition, last)
    entries.put(tx, RESENDS, origin, post.run)


def _letter(item: Item) -> DeadLetter:
    return msgspec.convert({"id": item.id, "at": item.at, **item.value}, DeadLetter)
