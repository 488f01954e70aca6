"""Alerts: events which say that a task looks unwell, and stop nothing."""

import asyncio
import math
import time
from collections import defaultdict
from weakref import WeakKeyDictionary

import msgspec

from catherd.bus.bus import Bus
from catherd.harness.messages import Verdict
from catherd.harness.notices import tell
from catherd.harness.task import Task
from catherd.spec.values import brief
from catherd.store.database import Transaction

FACTOR = 3
FLOOR = 1.0  # no shorter task is slow, so quick ones never ask the store
FEWEST = 20
FRESH = 60.0
_HISTORY = (
    "SELECT run, task, key, body FROM journal WHERE kind IN ('task', 'report') AND run IN"
    " (SELECT id FROM runs WHERE name = ? AND status = 'succeeded' ORDER BY id DESC LIMIT 100) LIMIT 10000"
)
_known: WeakKeyDictionary[Bus, dict[str, tuple[float, dict[str, float]]]] = WeakKeyDictionary()


class _Timed(msgspec.Struct):
    """What is needed of a task's first message, or of its report."""

    contract: str = ""
    basis: str | None = None
    seconds: float | None = None


def alert(task: Task, cause: str, text: str) -> None:
    if (key := f"alert:{cause}") not in task.mailbox.records:
        about = {"task": task.id, "contract": task.message.contract, "agent": task.agent}
        task.mailbox.write(key, "alert", {"cause": cause, "message": text, **about})
        tell(task, key, "alert", text, cause=cause)


def note_rejection(task: Task, complaint: str) -> None:
    """The newest verdict has failed. An answer from the cache is not the agent's, and does not count."""
    verdicts = [r for r in task.mailbox.records.values() if r.kind == "verdict" and r.key != "cache.verdict"]
    if len(verdicts) >= 2 and verdicts[-2].read(Verdict).failed:
        alert(task, "rejected", f"The answer failed validation twice in a row: {brief(complaint, 500)}")


class Pace:
    """Raises an alert while the task is still at work, once it has taken three times its contract's p95."""

    def __init__(self, task: Task) -> None:
        self._task, self._is_over = task, False

    def __enter__(self) -> None:
        self._arm(FLOOR)

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._timer.cancel()

    def _arm(self, span: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(span, lambda: self._task.mailbox.bus.spawn(self._look()))

    async def _look(self) -> None:
        task, bus, name = self._task, self._task.mailbox.bus, self._task.run.request.name
        known = _known.setdefault(bus, {})
        if name not in known or known[name][0] < time.monotonic():
            known[name] = time.monotonic() + FRESH, await bus.database.read(lambda tx: _usual(tx, name))
        if (usual := known[name][1].get(task.message.contract)) is None or self._is_over:
            return
        if (left := max(FACTOR * usual, FLOOR) - task.clock) > 0:
            return self._arm(max(left, 0.1))
        alert(task, "slow", f"The task has worked for {task.clock:.1f} s; its contract's p95 is {usual:.3g} s.")
        return await task.mailbox.flush()


def _usual(tx: Transaction, name: str) -> dict[str, float]:
    """The p95 of each contract's working time, over the newest runs of one name."""
    contracts, seconds = {}, {}
    for run, task, key, body in tx.execute(_HISTORY, name):
        found = msgspec.json.decode(body, type=_Timed)
        if key == "task":
            contracts[run, task] = found.contract
        elif found.basis == "verified":
            seconds[run, f"{task}/{key.removeprefix('report:')}".removeprefix("/")] = found.seconds or 0.0
    samples = defaultdict(list)
    for place in seconds.keys() & contracts.keys():
        samples[contracts[place]].append(seconds[place])
    return {name: sorted(s)[math.ceil(0.95 * len(s)) - 1] for name, s in samples.items() if len(s) >= FEWEST}
