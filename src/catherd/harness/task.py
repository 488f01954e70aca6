"""A task at work: its state, its clock, and the one way in which it waits."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from catherd.bus.mailbox import Mailbox
from catherd.harness.messages import Briefing, Call, CheckResult, Error, RunMessage, Stop, TaskMessage, Usage, Verdict
from catherd.models.breaker import Breakers
from catherd.models.catalog import Catalog
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.definition import Definition
from catherd.spec.errors import Failure
from catherd.spec.tool import Tool
from catherd.spec.values import digest
from catherd.tools.sources import Files
from catherd.tools.workshop import Workshop

if TYPE_CHECKING:
    from catherd.harness.stand_in import StandIn

State = Literal["idle", "ready", "working", "waiting", "reporting", "closed", "failed"]
MOVES: dict[State, tuple[State, ...]] = {
    "idle": ("ready",),
    "ready": ("working", "reporting"),
    "working": ("waiting", "reporting"),
    "waiting": ("working",),
    "reporting": ("closed", "failed"),
    "closed": (),
    "failed": (),
}


class Stopped(Failure):
    """The task was told to end. Nothing recovers from it."""


class Escalated(Stopped):
    """The agent asks for a person to take over, which no retry stands in for."""


class Passed(Failure):
    """A failure that began in a task below this one."""

    def __init__(self, error: Error) -> None:
        super().__init__(error.code, error.message)
        self.error = error


@dataclass(frozen=True)
class Run:
    """What all the tasks of a run share, in one process."""

    id: str
    request: RunMessage
    definition: Definition
    changed: frozenset[str]  # the tools and agents whose code is no longer what the run began with
    sources: Mapping[str, Files]
    resources: Mapping[str, Any]
    models: Catalog
    breakers: Breakers
    workshop: Workshop
    stand_in: StandIn | None = None

    @property
    def env(self) -> Mapping[str, str]:
        return self.workshop.env


class Task:
    def __init__(self, run: Run, mailbox: Mailbox, message: TaskMessage) -> None:
        self.run, self.mailbox, self.message, self.id = run, mailbox, message, mailbox.task
        self.state: State = "idle"
        self.agent, self.step = message.agent, ""
        self.usage = Usage()
        self.calls: dict[str, Call] = {}
        self.checks: list[CheckResult] = []
        self.tainted = set(message.tainted)
        self.accounts, self.time_limit, self.deadline = message.accounts, message.seconds, message.deadline
        self.wait_limit = message.wait
        self.briefing: Briefing | None = None
        self.heard: set[str] = set()  # the children whose reports have been counted
        # The rooms above know of other tasks, so they supply the tools that deal with them, given the gate.
        self.own_tools: Callable[[Any], Mapping[str, Tool]] = lambda gate: {}
        self.accept: Callable[[Task, Contract, str, Verdict], Awaitable[None]] | None = None
        self.announce: Callable[[Task, str, dict[str, Any], str], None] | None = None  # one of the harness's events
        # While a task undoes its effects, neither a stop nor a limit ends it.
        self.undoing = False
        self._worked, self._since = 0.0, time.monotonic()
        self._pauses = self._waits = 0
        self._alarms: set[asyncio.Future[None]] = set()
        mailbox.on_mail = partial(_ring_all, self._alarms)  # a method would make a cycle
        self.move("ready")

    def grants(self, agent: Agent, contract: Contract) -> tuple[dict[str, Tool], dict[str, Files]]:
        """The tools and sources that its agent, its contract and every coordinator above it allow."""
        definition, tools, sources = self.run.definition, self.message.tools, self.message.sources
        return (
            {n: tool for n, tool in definition.granted_tools(agent, contract).items() if tools is None or n in tools},
            {
                n: self.run.sources[n]
                for n in definition.granted_sources(agent, contract)
                if sources is None or n in sources
            },
        )

    def taint(self, origins: Iterable[str]) -> None:
        """Note untrusted content that reached the task from the store, where a replay would not meet it again."""
        if new := sorted(set(origins) - self.tainted):
            self.tainted.update(new)
            self.mailbox.write(f"tainted:{digest(new)}", "tainted", new)

    def move(self, state: State) -> None:
        if state not in MOVES[self.state]:
            raise RuntimeError(f"a task cannot go from {self.state} to {state}")
        self.state = state

    @property
    def clock(self) -> float:
        """Seconds of its own work. Waiting for other tasks or for people, and being dead, do not count."""
        return self._worked + (0 if self._pauses else time.monotonic() - self._since)

    def catch_up(self, clock: float) -> None:
        self._worked += max(0.0, clock - self.clock)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._worked, self._pauses = self.clock, self._pauses + 1
        try:
            yield
        finally:
            self._pauses, self._since = self._pauses - 1, time.monotonic()

    def guard(self) -> None:
        """Called before anything new is done. What the journal holds is replayed without asking."""
        if reason := self.reason_to_end():
            raise reason

    def reason_to_end(self) -> Failure | None:
        if self.undoing:
            return None
        if stop := self.mailbox.get("stop", Stop):
            return Stopped(stop.code, stop.message)
        if self.time_limit is not None and self.clock >= self.time_limit:
            return Failure("time_limit", f"the task used up its {self.time_limit:.3g} s of working time")
        if self.deadline is not None and time.time() >= self.deadline:
            return Failure("deadline", "the deadline has passed")
        return None

    async def suspend(self, until: float | None = None, *, busy: bool = False, firm: bool = False) -> None:
        """Wait for mail, holding no lease. A `firm` wait outlasts a stop and the deadline."""
        if not firm and not self.undoing:
            self.guard()
            until = min(filter(None, (until, self.deadline)), default=None)
        self._waits += 1
        if self._waits == 1:
            self.move("waiting")
        try:
            with self.paused():
                await self.mailbox.wait(until, busy=busy)
        finally:
            self._waits -= 1
            if not self._waits:
                self.move("working")

    async def attend[T](self, work: Awaitable[T], timeout: float | None = None, *, firm: bool = False) -> T:
        """Await work until it ends, overruns, or the task must end. Work that is given up is not waited for."""
        loop, future = asyncio.get_running_loop(), asyncio.ensure_future(work)
        give_up = None if timeout is None else time.monotonic() + timeout
        try:
            if not firm:
                self.guard()
            await asyncio.sleep(0)  # quick work is then done, and needs no timer
            while not future.done():
                spans = [] if give_up is None else [give_up - time.monotonic()]
                if spans and spans[0] <= 0:
                    raise Overrun(f"no result within {timeout:g} s")
                if not firm and not self.undoing:
                    self.guard()
                    spans += [] if self.time_limit is None else [max(self.time_limit - self.clock, 0.05 * self._pauses)]
                    spans += [] if self.deadline is None else [self.deadline - time.time()]
                await self._doze(loop, future, min(spans, default=None))
        except BaseException:
            future.cancel()
            future.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
            raise
        if future.cancelled():
            raise RuntimeError("it cancelled itself")
        return future.result()

    async def _doze(self, loop: asyncio.AbstractEventLoop, future: asyncio.Future[Any], span: float | None) -> None:
        alarm: asyncio.Future[None] = loop.create_future()

        def ring(_: object = None) -> None:
            if not alarm.done():
                alarm.set_result(None)

        future.add_done_callback(ring)
        timer = None if span is None else loop.call_later(span, ring)
        self._alarms.add(alarm)
        try:
            await alarm
        finally:
            self._alarms.discard(alarm)
            if timer:
                timer.cancel()


def _ring_all(alarms: set[asyncio.Future[None]]) -> None:
    for alarm in alarms:
        if not alarm.done():
            alarm.set_result(None)


class Overrun(Exception):
    """Work took longer than its timeout, and may still be going on."""
