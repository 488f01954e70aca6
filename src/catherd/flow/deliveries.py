"""The tasks at the top of a run: the one that was asked for, and one for each subscriber of each event."""

import re
from collections import deque
from dataclasses import dataclass
from typing import Any

from catherd.bus.post import Post
from catherd.flow import events, lanes
from catherd.flow.children import Children
from catherd.harness import entries, ledger
from catherd.harness.alerts import alert
from catherd.harness.envelope import hops, shown
from catherd.harness.messages import Basis, Error, Hop, Message, Report, RunMessage, Stop, weakest
from catherd.harness.own import once
from catherd.harness.task import Passed, Task
from catherd.spec.definition import Definition
from catherd.spec.errors import Failure, InputError
from catherd.spec.roles import CHAT
from catherd.spec.together import OWN_TOPICS
from catherd.spec.values import digest

PARALLEL = 256
DRIFT = f"{OWN_TOPICS}drift"


@dataclass
class Delivery:
    name: str
    contract: str
    input: Any
    lane: str | None
    event: Message | None = None

    @property
    def is_aside(self) -> bool:
        """Work on one of the harness's own events, such as an alert, has no say in how the run that sent it ends."""
        return bool(self.event and self.event.ancestry and (self.event.topic or "").startswith(OWN_TOPICS))


def first_slots(team: Definition, request: RunMessage) -> list[tuple[str | None, str]]:
    """The places in lanes that a run takes as it is acknowledged."""
    if request.rerun:
        return []
    if request.event:
        return list(events.slots(team, request.user, request.event))
    return (
        [(lanes.lane(request.user, request.name, request.session), request.name)]
        if request.name.startswith(f"{CHAT}:")
        else []
    )


class Deliveries:
    """Reads the run's mail in order. What is started depends on the lanes, and is found in the journal on a replay."""

    def __init__(self, task: Task) -> None:
        self.task, self.children = task, Children(task)
        self.reports: dict[str, Report] = {}
        self.woken: list[str] = []
        self._all: dict[str, Delivery] = {}
        self._unheard: list[Message] = []
        self._free: deque[Delivery] = deque()
        self._queued: dict[str, deque[Delivery]] = {}
        self._moved: set[str] = set()  # lanes in which it may now be our turn
        self._leaving: list[Delivery] = []
        self._read = 0

    async def run(self) -> None:
        task, request = self.task, self.task.run.request
        try:
            if request.event:
                self._route(request.event)
                if request.event.topic == DRIFT:
                    alert(task, "drift", request.event.payload["message"])
                else:
                    await self._wake_others(request.event)
            else:
                lane = next((lane for lane, _ in first_slots(task.run.definition, request)), None)
                self._add(Delivery(request.name, request.name, request.input, lane))
            while True:
                self._read_mail()
                if self._leaving or self._moved:
                    await self._move_lanes()
                    continue
                self._send_free()
                if self._read == len(task.mailbox.mail):
                    if len(self.reports) == len(self._all):
                        return
                    await task.suspend(firm=bool(self.children.open))
        except Failure as failure:
            await self.children.end(Stop(code="cancelled", message=f"stopped, because the run failed: {failure.code}"))
            raise

    def outcome(self) -> tuple[Any, Basis]:
        """The run's output, and the weakest basis among its tasks."""
        request = self.task.run.request
        basis = weakest(report.basis for name, report in self.reports.items() if not self._all[name].is_aside)
        if not request.event:
            return self.reports[request.name].output, basis
        heard = [each for each in self._all.values() if each.event is request.event]
        return {"outputs": {each.contract: self.reports[each.name].output for each in heard}, "woke": self.woken}, basis

    async def finish(self) -> None:
        """Give up every place in a lane, and keep the events that were not handled."""
        task = self.task
        while self._read < len(task.mailbox.mail):
            try:
                self._read_mail()
            except Failure:
                continue  # the run has failed already
        left = [each for name, each in self._all.items() if not (name in self.reports and not self.reports[name].error)]
        if self._unheard or (left and any(each.event for each in self._all.values())):
            await task.mailbox.commit(lambda post: self._bury(post, left))
        self._leaving += [each for each in left if each.lane]
        if self._leaving:
            await self._move_lanes()

    def _read_mail(self) -> None:
        mail = self.task.mailbox.mail
        while self._read < len(mail):
            record, self._read = mail[self._read], self._read + 1
            if record.kind == "event":
                self._route(record.read(Message))
            elif record.kind == "turn":
                self._moved.add(record.value)
            elif record.kind == "report" and (delivery := self._all.get(record.key.removeprefix("report:"))):
                self.reports[delivery.name] = report = self.children.receive(delivery.name, record)
                if report.error and not delivery.is_aside:
                    raise Passed(report.error)
                if delivery.lane and f"left:{delivery.name}" not in self.task.mailbox.records:
                    self._leaving.append(delivery)

    def _route(self, event: Message) -> None:
        run, topic = self.task.run, event.topic or ""
        subscribers = run.definition.subscribers(topic)
        if not subscribers and not topic.startswith(OWN_TOPICS) and event is not run.request.event:
            self._unheard.append(event)
        found = zip(subscribers, events.slots(run.definition, run.request.user, event), strict=True)
        for contract, (lane, name) in found:
            if event.receiver in (None, contract.name):
                self._add(Delivery(name, contract.name, event.payload, None if run.request.rerun else lane, event))

    def _add(self, delivery: Delivery) -> None:
        self._all[delivery.name] = delivery
        if self.children.was_sent(delivery.name):
            self._send(delivery)
        elif delivery.lane:
            self._queued.setdefault(delivery.lane, deque()).append(delivery)
            self._moved.add(delivery.lane)
        else:
            self._free.append(delivery)

    def _send_free(self) -> None:
        while self._free and len(self.children.open) < PARALLEL:
            self._send(self._free.popleft())

    def _send(self, delivery: Delivery) -> None:
        path: list[Hop] = []
        if event := delivery.event:
            mark, limit = digest(event.payload), self.task.run.definition.limits.run.hops
            path = [*event.ancestry, Hop(task=delivery.name, contract=delivery.contract, mark=mark, via=event.topic)]
            if any((hop.contract, hop.mark) == (delivery.contract, mark) for hop in event.ancestry):
                raise Failure("cycle", f"{delivery.contract} got the same payload from its own work: {shown(path)}")
            if hops(path) > limit and not delivery.is_aside:
                raise Failure("hop_limit", f"events went on for more than {limit} hops: {shown(path)}")
        try:
            self.children.send(
                delivery.name,
                delivery.contract,
                None,
                delivery.input,
                ancestry=path,
                optional=delivery.is_aside,
                is_valid=not event,
                tainted=event.tainted if event else None,
            )
        except InputError as error:
            if not delivery.is_aside:
                raise Failure("invalid_input", f"{delivery.name}: {error}") from None
            unfit = Error(code="invalid_input", message=str(error))
            self.reports[delivery.name] = Report(status="failed", agent="", error=unfit)

    async def _move_lanes(self) -> None:
        mailbox, leaving = self.task.mailbox, self._leaving
        moved = self._moved | {each.lane for each in leaving if each.lane}
        self._leaving, self._moved = [], set()
        if leaving:
            # On its own: then either this run sees a newcomer's place, or the newcomer sees that ours has gone.
            await mailbox.commit(lambda post: lanes.leave(post, [each.name for each in leaving]))
        heads = await mailbox.commit(lambda post: {name: lanes.head(post.tx, name) for name in moved})
        for name, found in heads.items():
            queue = self._queued.get(name)
            if found and found[0] != mailbox.run and any(each.lane == name for each in leaving):
                key = f"turn:{found[1]}"
                await mailbox.bus.post(found[0], lambda post, key=key, name=name: post.send("", key, "turn", name))  # type: ignore[misc]
            elif queue and found == (mailbox.run, queue[0].name):
                self._free.append(queue.popleft())
        for each in leaving:
            if (key := f"left:{each.name}") not in mailbox.records:
                mailbox.write(key, "left", None)

    async def _wake_others(self, event: Message) -> None:
        """An event from outside also reaches the steps of other runs that wait for it."""
        task, bus = self.task, self.task.mailbox.bus
        if task.run.request.rerun or event.receiver:
            return

        def find(post: Post) -> list[tuple[str, str]]:
            post.tx.lock(events.DEAD)
            if not (found := events.waiting(post.tx, event, task.run.request.user)) and self._all:
                events.keep_for_waits(post, task, event)
            elif not found:
                events.bury(post, task, event, "no contract subscribes to it, and no step waits for it")
            return found

        for run_id, waiter in await once(task, "waiters", find):
            await bus.post(run_id, lambda post, waiter=waiter: events.wake(post, waiter, event))  # type: ignore[misc]
            self.woken.append(run_id)

    def _bury(self, post: Post, left: list[Delivery]) -> None:
        for event in self._unheard:
            if not entries.get(post.tx, f"{post.run}/taken", event.id):
                events.bury(post, self.task, event, "no contract subscribes to it, and no step waited for it")
        for each in left:
            if each.event:
                error = self.reports[each.name].error if each.name in self.reports else None
                reason = f"its task failed: {error.code}" if error else "its run ended before it was handled"
                events.bury(post, self.task, each.event, reason, each.contract)
        undone = [entry.step for entry in ledger.entries(post.tx, post.run) if entry.state == "undone"]
        for name in {re.split("[/#]", step)[0] for step in undone} - {each.name for each in left}:
            if (done := self._all.get(name)) and done.event and "undoing" in self.task.mailbox.records:
                events.bury(post, self.task, done.event, "its effects were undone when its run failed", done.contract)
