"""Gives each mailbox to its handler, together with what its run needs in this process."""

from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakValueDictionary

import msgspec

from catherd.bus import journal
from catherd.bus.bus import Bus
from catherd.bus.dispatcher import Dispatcher
from catherd.bus.mailbox import Mailbox
from catherd.bus.post import Post
from catherd.flow import lanes, runs
from catherd.flow.notifying import deliver
from catherd.flow.resources import Resources
from catherd.flow.runs import Result
from catherd.flow.tasks import assigned, handle_task, refuse_changed_code
from catherd.harness import notices
from catherd.harness.messages import RunMessage, TaskMessage
from catherd.harness.stand_in import StandIn
from catherd.harness.task import Run
from catherd.models.breaker import Breakers
from catherd.models.catalog import Catalog
from catherd.spec.definition import Definition
from catherd.spec.values import decode, digest, encode
from catherd.store.database import Database, Transaction
from catherd.tools.sources import Shelf

Handler = Callable[[Run, Mailbox], Awaitable[None]]
_KEEP = "INSERT INTO definitions VALUES (?, ?) ON CONFLICT (id) DO NOTHING"


class Engine:
    def __init__(
        self,
        database: Database,
        dispatcher: Dispatcher,
        definition: Definition,
        shelf: Shelf,
        models: Catalog,
        resources: Resources,
    ) -> None:
        self.database, self.definition = database, definition
        self.bus = Bus(database, dispatcher, self._handle)
        self._shelf, self.models, self.resources = shelf, models, resources
        self.handler: Handler = handle  # `insight` wraps it, for logs and traces
        self.stand_ins: dict[str, StandIn] = {}  # of replays, whose record is in no store here
        self._breakers = Breakers()
        self._runs: WeakValueDictionary[str, Run] = WeakValueDictionary()
        self._definitions: dict[str, tuple[Definition, frozenset[str]]] = {}

    async def submit(self, run_id: str, request: RunMessage, key: str | None, *, sync: bool) -> str:
        return await self.begin(run_id, lambda post: runs.create(post, self.definition, request, key), sync=sync)

    async def begin(self, run_id: str, create: Callable[[Post], str], *, sync: bool) -> str:
        """Start a run on today's definition."""
        definition = self.definition
        is_new = definition.id not in self._definitions

        def work(post: Post) -> str:
            if is_new:
                post.tx.execute(_KEEP, definition.id, encode(definition.stored))
            return create(post)

        run_id = await self.bus.post(run_id, work, sync=sync)
        self._definitions[definition.id] = definition, frozenset()
        return run_id

    async def drive(self, run_id: str) -> Result:
        """Work on a run until it ends or waits for a person."""
        bus = self.bus
        with bus.watch(run_id) as watch:
            while True:
                watch.quiet.clear()
                if watch.error:
                    raise watch.error
                if not bus.count_awake(run_id):
                    result = await self.database.read(lambda tx: runs.result(tx, run_id, brief=True))
                    if result.status != "running" and (result.reviews or not await self._help_ahead(result)):
                        return result
                    await bus.pick_up(run_id)
                await watch.quiet.wait()

    async def _help_ahead(self, result: Result) -> bool:
        """Whether a run waits only for its turn behind runs that can be worked on, which this process then does."""
        if result.status != "waiting":
            return False

        def look(tx: Transaction) -> dict[str, str]:
            ahead = {*lanes.ahead_of(tx, result.run_id), result.run_id}
            return {run_id: runs.result(tx, run_id, brief=True).status for run_id in ahead}

        # Its turn can have come since it was last looked at.
        moving = [run_id for run_id, status in (await self.database.read(look)).items() if status != "waiting"]
        for run_id in set(moving) - self.bus.watched.keys():
            self.bus.spawn(self.drive(run_id))
        return bool(moving)

    async def load(self, run_id: str) -> Run:
        if (run := self._runs.get(run_id)) is None:
            sql = (
                "SELECT definition, body FROM runs JOIN journal ON run = runs.id"
                " WHERE runs.id = ? AND task = '' AND journal.key = 'run'"
            )
            [(definition_id, body)] = await self.database.read(lambda tx: tx.execute(sql, run_id))
            request = msgspec.json.decode(body, type=RunMessage)
            definition, changed = self._definitions.get(definition_id) or await self._restore(definition_id)
            sources = self._shelf.open(definition.sources, request.sources)
            run = Run(
                run_id,
                request,
                definition,
                changed,
                sources,
                await self.resources.open(),
                self.models,
                self._breakers,
                self.resources.workshop,
                self.stand_ins.get(run_id) or await self._stand_in(request),
            )
            run = self._runs.setdefault(run_id, run)
        return run

    async def review_changes(self, run_id: str, *, accept: bool) -> None:
        """Before a run is carried on: refuse if the code that its open tasks use has changed, or accept that."""
        run = await self.load(run_id)
        if run.changed and accept:
            await self.bus.post(run_id, self.accept_changes, sync=True)
            self._runs.pop(run_id, None)
        elif run.changed:
            sql = "SELECT body FROM mailboxes JOIN journal USING (run, task) WHERE run = ? AND key = 'task'"
            for (body,) in await self.database.read(lambda tx: tx.execute(sql, run_id)):
                message = msgspec.json.decode(body, type=TaskMessage)
                refuse_changed_code(run, *assigned(run, message))

    def accept_changes(self, post: Post) -> None:
        [(definition_id,)] = post.tx.execute("SELECT definition FROM runs WHERE id = ?", post.run)
        stored = _stored(post.tx, definition_id) | {"code": self.definition.code}
        post.tx.execute(_KEEP, digest(stored), encode(stored))
        post.tx.execute("UPDATE runs SET definition = ? WHERE id = ?", digest(stored), post.run)
        post.append("", f"changes:{digest(stored)}", "changes_accepted", {"was": definition_id})

    async def _stand_in(self, request: RunMessage) -> StandIn | None:
        if (rerun := request.rerun) is None:
            return None
        return StandIn(rerun, await self.database.read(lambda tx: journal.of_run(tx, rerun.of or "")))

    async def _restore(self, definition_id: str) -> tuple[Definition, frozenset[str]]:
        now = self.definition
        if definition_id == now.id:
            return now, frozenset()
        stored = await self.database.read(lambda tx: _stored(tx, definition_id))
        changed = frozenset(name for name, mark in stored["code"].items() if now.code.get(name) != mark)
        return self._definitions.setdefault(definition_id, (now.restored(stored), changed))

    async def _handle(self, mailbox: Mailbox) -> None:
        if mailbox.task.startswith(notices.PREFIX):
            await deliver(mailbox, self.definition.notify, self.resources.env)
        else:
            await self.handler(await self.load(mailbox.run), mailbox)


def handle(run: Run, mailbox: Mailbox) -> Awaitable[None]:
    return (handle_task if mailbox.task else runs.handle_run)(run, mailbox)


def _stored(tx: Transaction, definition_id: str) -> dict[str, Any]:
    return dict(decode(tx.execute("SELECT body FROM definitions WHERE id = ?", definition_id)[0][0]))
