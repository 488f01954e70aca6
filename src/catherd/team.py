"""The facade, and the one place where the parts are wired together."""

import asyncio
import copy
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from catherd.bus import journal
from catherd.bus.backend import Backend
from catherd.bus.journal import Record
from catherd.flow import decisions, runs
from catherd.flow.children import valid_input
from catherd.flow.corrections import refuse_own
from catherd.flow.engine import Engine
from catherd.flow.readiness import Readiness
from catherd.flow.resources import Resources
from catherd.flow.runs import Result, Summary
from catherd.flow.stepping_in import SteppingIn
from catherd.flow.together import Together
from catherd.flow.working import DRAIN, SLOTS, working
from catherd.harness.messages import Account, Decision, Review, RunMessage
from catherd.insight import overview
from catherd.insight.calls import artifacts
from catherd.insight.hindsight import Hindsight
from catherd.insight.stream import Event, follow, settled
from catherd.insight.trace import Trace
from catherd.models.catalog import Catalog
from catherd.spec import agent
from catherd.spec.advice import advice
from catherd.spec.assemble import assemble
from catherd.spec.compatibility import breaks
from catherd.spec.contract import Contract
from catherd.spec.definition import Definition
from catherd.spec.errors import Fault, TeamError, UsageError, unknown
from catherd.spec.limits import TeamLimits
from catherd.spec.lint import lint
from catherd.spec.load import Loader, team_folder
from catherd.spec.settings import environment
from catherd.spec.threads import block
from catherd.spec.values import brief
from catherd.spec.workflow import Workflow
from catherd.store.database import Transaction
from catherd.tools.builtin import builtins, declare
from catherd.tools.sources import Shelf

PathLike = str | os.PathLike[str]


class RunOptions(TypedDict, total=False):
    key: str | None
    user: str | None
    session: str | None
    model: str | None
    labels: list[str] | None  # the only labels of the context that the run may use
    accounts: list[Account]  # further budgets, such as that of a server's key
    sources: Mapping[str, PathLike | list[PathLike]] | None


class Team(SteppingIn, Together, Hindsight):
    """Agents, contracts and workflows, with the store of their runs.

    Use it in `async with` to keep the store, the models and the resources open between calls.
    """

    _opening: asyncio.Future[tuple[Engine, AsyncExitStack]] | None = None
    _users = 0

    def __init__(
        self,
        agents: Iterable[agent.Agent] = (),
        contracts: Iterable[Contract] = (),
        workflows: Iterable[Workflow] = (),
        *,
        tools: Iterable[Callable[..., Any]] = (),
        sources: Mapping[str, Any] | None = None,
        models: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        limits: TeamLimits | Mapping[str, Any] | None = None,
        guards: Iterable[Any] = (),
        notify: Mapping[str, Any] | None = None,
        access: Mapping[str, Any] | None = None,
        folder: PathLike = ".",
        store: PathLike | None = None,
    ) -> None:
        declared = {"sources": sources, "models": models, "resources": resources, "limits": limits, "guards": guards}
        declared |= {"notify": notify, "access": access}
        definition = assemble([*agents, *contracts, *workflows], tools, builtins(), declared)
        if faults := list(lint(definition)):
            raise TeamError(faults)
        self._wire(definition, Path(folder).resolve(), store)

    @classmethod
    def load(
        cls,
        folder: PathLike = ".",
        *,
        profile: str | None = None,
        models: Mapping[str, Any] | None = None,
        resources: Mapping[str, Any] | None = None,
        store: PathLike | None = None,
    ) -> Self:
        """Read a team's folder. `models` and `resources` stand in for those of the files. Raises TeamError."""
        team, faults = cls._read(folder, profile, {"models": models or {}, "resources": resources or {}}, store)
        if found := faults(()):
            raise TeamError(found)
        return team

    @classmethod
    def check(
        cls, folder: PathLike = ".", *, profile: str | None = None, advise: bool = False, against: Team | None = None
    ) -> list[Fault]:
        """Every fault of a team's files, its sources and its settings.

        `advise` adds the design review's advice, and `against` the changes that break callers of that earlier team.
        """
        team, faults = cls._read(folder, profile, {}, None)
        reviewed = [] if faults(()) else [*advice(team.definition)]
        broken = breaks(against.definition, team.definition) if against and not faults(()) else ()
        return faults([each for each in (*team.faults(), *reviewed, *broken) if advise or not each.is_advice])

    def faults(self) -> Iterator[Fault]:
        """What would stop a run although the declarations are sound: a missing file, variable or price."""
        return self._readiness.faults()

    async def run(self, name: str, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        """Run a contract or a workflow until it ends or waits for a person. Raises InputError for bad input."""
        async with self.opened() as engine:
            request, run_id = await self.request(name, input, options), runs.new_id()
            await engine.resources.open()
            with engine.bus.watch(run_id):
                return await self._drive(
                    engine, await engine.submit(run_id, request, options.get("key"), sync=False), name
                )

    def run_sync(self, name: str, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        return block(self.run(name, input, **options))

    async def stream(self, name: str, input: Any = None, **options: Unpack[RunOptions]) -> AsyncGenerator[Event]:
        """Run as `run` does, and give the events of all its tasks as they happen. The last one holds the result."""
        async with self, aclosing(self.follow(await self.submit(name, input, **options), work=True)) as events:
            async for event in events:
                yield event

    async def follow(self, run_id: str, after: int = 0, *, work: bool = False) -> AsyncGenerator[Event]:
        """A run's events from a position on, until it ends or waits for a person. `work` also carries it on."""
        async with self:
            run_id = (await self.result(run_id)).run_id
            outcome = partial(self.resume, run_id) if work else partial(settled, partial(self.result, run_id))
            events = follow(self._models.shared.live, run_id, partial(self.records, run_id), outcome, after)
            async with aclosing(events):
                async for event in events:
                    yield event

    async def submit(self, name: str, input: Any = None, **options: Unpack[RunOptions]) -> str:
        """Store a run and give its id. A worker, or `resume`, does the work."""
        async with self.opened() as engine:
            return await engine.submit(
                runs.new_id(), await self.request(name, input, options), options.get("key"), sync=True
            )

    async def resume(self, run_id: str, *, accept_changes: bool = False) -> Result:
        """Carry a run on from where it stopped."""
        async with self.opened() as engine:
            result = await self._result(engine, run_id)
            if result.status in ("running", "waiting"):
                await engine.review_changes(result.run_id, accept=accept_changes)
            return await self._drive(engine, result.run_id)

    async def cancel(self, run_id: str, *, by: str | None = None, wait: bool = True) -> Result:
        """Stop a run and undo its effects. A run that has ended stays as it is."""
        async with self.opened() as engine:
            run_id = await engine.database.read(lambda tx: runs.find(tx, run_id))
            await engine.bus.post(run_id, lambda post: runs.cancel(post, by or runs.login()), sync=True)
            return await (self._drive if wait else self._result)(engine, run_id)

    async def approve(
        self, review_id: str, *, args: Mapping[str, Any] | None = None, output: Any = None, **how: Unpack[Deciding]
    ) -> Result:
        """Let a call go ahead, with any `args` changed, or give an escalated task its `output`."""
        return await self._decide(review_id, ("approval", "escalation"), True, output if args is None else args, how)

    async def reject(
        self,
        review_id: str,
        reason: str | None = None,
        *,
        by: str | None = None,
        accept_changes: bool = False,
        wait: bool = True,
    ) -> Result:
        """Refuse a call, and tell its agent why, or let an escalated task fail."""
        how: Deciding = {"reason": reason, "by": by, "accept_changes": accept_changes, "wait": wait}
        return await self._decide(review_id, ("approval", "escalation"), False, None, how)

    async def settle(self, review_id: str, *, happened: bool, result: Any = None, **how: Unpack[Deciding]) -> Result:
        """Say whether an effect in doubt happened, and if so with what result."""
        return await self._decide(review_id, ("in_doubt",), happened, result, how)

    async def result(self, run_id: str) -> Result:
        """Where a run stands, without working on it."""
        async with self.opened() as engine:
            return await self._result(engine, run_id)

    async def runs(self, *, status: str | None = None, limit: int = 50) -> list[Summary]:
        return await self.query(lambda tx: overview.runs(tx, limit, status=status))

    async def unfinished(self, name: str, input: Any = None, **options: Unpack[RunOptions]) -> list[Summary]:
        """The runs that were asked for the same thing and have not ended."""
        mark = runs.fingerprint(await self.request(name, input, options))
        return await self.query(lambda tx: overview.runs(tx, 5, unfinished=mark))

    async def reviews(self) -> list[Review]:
        return await self.query(runs.open_reviews)

    async def review(self, review_id: str) -> Review:
        return await self.query(lambda tx: decisions.find(tx, review_id))

    async def trace(self, run_id: str) -> Trace:
        return Trace(await self.query(lambda tx: journal.of_run(tx, runs.find(tx, run_id))))

    async def artifacts(self, run_id: str) -> dict[str, dict[str, bytes]]:
        """The files that sandboxed code left, by task and by name."""
        return artifacts(await self.query(lambda tx: journal.of_run(tx, runs.find(tx, run_id))))

    async def records(self, run_id: str, after: int = 0) -> list[Record]:
        """The run's journal, from a position on."""
        return await self.query(lambda tx: journal.of_run(tx, run_id, after))

    def apart(self, store: Path, definition: Definition | None = None) -> Self:
        """This team on an embedded store of its own, with no broker and no exporter: for replays and evaluations."""
        twin = copy.copy(self)
        twin._opening, twin._users = None, 0
        env = {name: value for name, value in self.env.items() if not name.startswith("CATHERD_")}
        twin._wire(definition or self.definition, self.folder, store, env)
        return twin

    async def __aenter__(self) -> Self:
        self._users += 1
        try:
            if self._opening is None:
                self._opening = asyncio.ensure_future(self._open())
            await asyncio.shield(self._opening)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self._users -= 1
        if not self._users and self._opening:
            opening, self._opening = self._opening, None
            with suppress(Exception):  # whoever entered has had that error
                await opening
            if not opening.exception():
                await opening.result()[1].aclose()

    @classmethod
    def _read(
        cls, folder: PathLike, profile: str | None, given: Mapping[str, Mapping[str, Any]], store: PathLike | None
    ) -> tuple[Self, Callable[[Iterable[Fault]], list[Fault]]]:
        path = team_folder(folder)
        loader, team = Loader(path, builtins(), declare), cls.__new__(cls)
        definition = loader.load(profile or environment(path).get("CATHERD_PROFILE"), given)
        team._wire(definition, path, store)
        return team, lambda more: loader.located([*lint(definition), *more])

    def _wire(
        self, definition: Definition, folder: Path, store: PathLike | None, env: Mapping[str, str] | None = None
    ) -> None:
        self.definition, self.folder, self.env = definition, folder, environment(folder) if env is None else env
        self.backend = Backend(os.fspath(store or self.env.get("CATHERD_STORE") or ""), self.env, folder)
        self.store = self.backend.path
        self._shelf, self._models = Shelf(folder, self.store), Catalog(definition.models, self.env, folder)
        self._readiness = Readiness(definition, self._shelf, self._models, self.env)

    async def _open(self) -> tuple[Engine, AsyncExitStack]:
        async with AsyncExitStack() as stack:
            database, dispatcher = await self.backend.open(stack, self._models.shared)
            stack.push_async_callback(self._models.close)
            resources = Resources(self.definition.resources, self.env, self.folder)
            stack.push_async_callback(resources.close)
            engine = Engine(database, dispatcher, self.definition, self._shelf, self._models, resources)
            if self.env.get("CATHERD_LOG") or self.env.get("CATHERD_OTLP"):
                from catherd.insight.telemetry import attach

                attach(engine, self.env, stack)
            await engine.bus.start()
            stack.push_async_callback(engine.bus.close)
            return engine, stack.pop_all()

    @asynccontextmanager
    async def opened(self) -> AsyncIterator[Engine]:
        """The engine, for the parts of catherd that are built on a team."""
        async with self:
            yield self._opening.result()[0]  # type: ignore[union-attr]

    @asynccontextmanager
    async def working(
        self, agents: Iterable[str] | None = None, *, slots: int = SLOTS, drain: float = DRAIN
    ) -> AsyncIterator[None]:
        """Work on every run that is due, `slots` tasks at a time. On exit they have `drain` seconds to finish."""
        async with self.opened() as engine, working(engine, agents, slots, drain):
            watching = engine.bus.spawn(self.keep_watch())
            try:
                yield
            finally:
                watching.cancel()

    async def query[T](self, work: Callable[[Transaction], T]) -> T:
        async with self.opened() as engine:
            return await engine.database.read(work)

    async def request(self, name: str, input: Any, options: RunOptions) -> RunMessage:
        value = valid_input(self.definition.resolve(name)[0], {} if input is None else input, self.env)
        return await self._prepare(RunMessage(name=name, input=value, user=""), options)

    async def _prepare(self, request: RunMessage, options: RunOptions) -> RunMessage:
        for option in options.keys() - RunOptions.__annotations__.keys():
            raise UsageError(unknown("option", option, RunOptions.__annotations__))
        for option in ("user", "session", "key", "model"):
            value = options.get(option)
            if value is not None and not (isinstance(value, str) and 0 < len(value) <= 500 and value.isprintable()):
                raise UsageError(
                    f"`{option}` should be text of 1 to 500 printable characters, not {brief(repr(value), 60)}"
                )
        request.user, request.labels = options.get("user") or runs.login(), options.get("labels")
        request.session, request.model = options.get("session"), options.get("model")
        request.accounts = options.get("accounts", [])
        for source, paths in (options.get("sources") or {}).items():
            if source not in self.definition.sources:
                raise UsageError(unknown("source", source, self.definition.sources))
            request.sources[source] = [
                os.path.abspath(os.path.expanduser(p)) for p in (paths if isinstance(paths, list) else [paths])
            ]
        await self.require(request)
        return request

    async def require(self, request: RunMessage) -> None:
        await self._readiness.require(request)

    async def _result(self, engine: Engine, run_id: str) -> Result:
        return await engine.database.read(lambda tx: runs.result(tx, runs.find(tx, run_id)))

    async def _drive(self, engine: Engine, run_id: str, name: str | None = None) -> Result:
        result = await engine.drive(run_id)
        if result.status == "succeeded":
            name = name or (await engine.database.read(lambda tx: runs.name_of(tx, run_id)))
            with suppress(UsageError, ValueError):  # the team has changed since, and the output stays plain data
                result.output = self.definition.resolve(name)[0].output.build(result.output)
        return result

    async def _decide(self, review_id: str, kinds: tuple[str, ...], yes: bool, value: Any, how: Deciding) -> Result:
        async with self.opened() as engine:
            review = await self.review(review_id)
            if review.kind not in kinds:
                way = "settle it as having happened or not" if review.kind == "in_doubt" else "approve or reject it"
                raise UsageError(f"review {review.id} is of the kind {review.kind}; {way}")
            value = decisions.valid_value(review, value) if yes else None
            made = Decision(yes=yes, by=how.get("by") or runs.login(), value=value, reason=how.get("reason"))
            if yes or review.kind == "in_doubt":
                await engine.database.read(lambda tx: refuse_own(tx, self.definition.access, review.run_id, made.by))
            await engine.review_changes(review.run_id, accept=how.get("accept_changes", False))
            await engine.bus.post(review.run_id, lambda post: decisions.decide(post, review, made), sync=True)
            return await (self._drive if how.get("wait", True) else self._result)(engine, review.run_id)


class Deciding(TypedDict, total=False):
    by: str | None
    reason: str | None
    accept_changes: bool
    wait: bool  # False leaves the work to a worker


class Agent(agent.Agent):
    """An agent that can also run a contract by itself, as a team of one."""

    def run_sync(self, contract: Contract, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        return block(self.run(contract, input, **options))

    async def run(self, contract: Contract, input: Any = None, **options: Unpack[RunOptions]) -> Result:
        return await self.team(contract).run(contract.name, input, **options)

    def team(self, *contracts: Contract, **settings: Any) -> Team:
        """The team in which this agent handles these contracts. It can decide reviews and resume runs."""
        handler = copy.copy(self)
        object.__setattr__(handler, "handles", [contract.name for contract in contracts])
        return Team([handler], contracts, **settings)
