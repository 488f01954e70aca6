"""A whole run as one stream of typed events: its journal, with the text that its models are writing in between."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import Any

import msgspec

from catherd.bus.journal import Record, reporter
from catherd.bus.shared import Live
from catherd.flow.runs import Result
from catherd.harness.listening import Piece
from catherd.harness.messages import Call, CheckResult, Replied, Report, Review, TaskMessage, Usage, Verdict

TICK = 0.05
MAX_HELD = 100_000  # pieces of text; a reader that is further behind loses text, and never a record
_BOOKKEEPING = ("run", "prompt", "ask", "sent", "charge", "item_sent", "failed", "stopped", "compensation")


def _tag(name: str) -> str:
    return "".join(f"_{char.lower()}" if char.isupper() else char for char in name)[1:]


class Event(msgspec.Struct, kw_only=True, tag=_tag):
    task: str = ""
    position: int = 0  # in the journal, and 0 for what is not kept there


class TaskStarted(Event):
    contract: str
    agent: str
    input: Any
    tentative: bool


class Text(Event):
    """A piece of a reply. Nothing has checked it yet. The part `restart` voids the call's earlier pieces."""

    call: str
    part: str
    text: str
    tool: str
    provisional: bool = True


class ModelReplied(Event):
    call: str
    model: str
    usage: Usage
    lost: bool  # no whole reply came, and the call's text is void


class ToolCalled(Event):
    tool: str
    args: Any
    ok: bool
    error: str | None


class Verified(Event):
    output: Any


class Rejected(Event):
    checks: list[CheckResult]


class ReviewOpened(Event):
    review: Review


class TaskEnded(Event):
    report: Report


class Recorded(Event):
    """Any other record, such as a decision, an effect, a route or a look in the cache."""

    kind: str
    value: Any


class Finished(Event):
    """The last event. The run has ended, or waits for a person."""

    result: Result


def event(record: Record) -> Event | None:
    at: dict[str, Any] = {"task": record.task, "position": record.id}
    match record.kind:
        case "task":
            sent = record.read(TaskMessage)
            return TaskStarted(sent.contract, sent.agent, sent.input, sent.tentative, **at)
        case "reply":
            replied = record.read(Replied)
            return ModelReplied(_call_of(record), replied.reply.model, Usage.of(replied.reply), replied.lost, **at)
        case "call":
            call = record.read(Call)
            return ToolCalled(call.tool, call.args, call.ok, call.error, **at)
        case "verdict":
            verdict = record.read(Verdict)
            return Rejected(verdict.failed, **at) if verdict.failed else Verified(verdict.output, **at)
        case "review":
            return ReviewOpened(record.read(Review), **at)
        case "report":
            return TaskEnded(record.read(Report), task=reporter(record), position=record.id)
    return None if record.kind in _BOOKKEEPING else Recorded(record.kind, record.value, **at)


async def follow(
    live: Live,
    run_id: str,
    records: Callable[[int], Awaitable[list[Record]]],
    outcome: Callable[[], Awaitable[Result]],
    after: int = 0,
) -> AsyncGenerator[Event]:
    """`outcome` is started once the stream listens, and gives the run's result in the end."""
    merger = _Merger(after)
    async with live.subscribe(run_id, merger.hear):
        ending = asyncio.ensure_future(outcome())
        try:
            while True:
                done, _ = await asyncio.wait([ending], timeout=TICK)
                for each in merger.merged(await records(merger.position)):
                    yield each
                if done:
                    break
        finally:
            ending.cancel()
            await asyncio.wait([ending])
    yield Finished(ending.result())


async def settled(result: Callable[[], Awaitable[Result]]) -> Result:
    """Wait, without working on it, until a run has ended or waits for a person."""
    while (found := await result()).status == "running":  # noqa: ASYNC110
        await asyncio.sleep(5 * TICK)
    return found


class _Merger:
    """Puts a call's text after its `ask` record and before its reply, whichever way each arrived."""

    def __init__(self, after: int) -> None:
        self.position, self._after = 0, after
        self._held: dict[tuple[str, str], list[Text]] = {}
        self._is_open: dict[tuple[str, str], bool] = {}
        self._count = 0

    def hear(self, message: bytes) -> None:
        piece = msgspec.json.decode(message, type=Piece)
        if self._count < MAX_HELD and self._is_open.get(call := (piece.task, piece.call), True):
            text = Text(piece.call, piece.delta.part, piece.delta.text, piece.delta.tool, task=piece.task)
            self._held.setdefault(call, []).append(text)
            self._count += 1

    def merged(self, records: Iterable[Record]) -> Iterator[Event]:
        for record in records:
            self.position = record.id
            if record.kind == "ask":
                self._is_open[record.task, record.key] = True
            elif record.kind == "reply":
                self._is_open[call := (record.task, _call_of(record))] = False
                yield from self._texts(call)
            if record.id > self._after and (found := event(record)):
                yield found
        for call in [call for call in self._held if call in self._is_open]:
            yield from self._texts(call)

    def _texts(self, call: tuple[str, str]) -> list[Text]:
        self._count -= len(texts := self._held.pop(call, []))
        return texts


def _call_of(reply: Record) -> str:
    return ".ask".join(reply.key.rsplit(".reply", 1))
