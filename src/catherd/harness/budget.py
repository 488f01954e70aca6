"""Budgets. A call reserves the most that it can use and settles afterwards, so parallel tasks cannot overshoot."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from catherd.bus.post import Post
from catherd.harness.messages import Account, Asked, Replied, Usage
from catherd.harness.task import Task
from catherd.models.base import Conversation, Model, Reply
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import Failure
from catherd.spec.limits import TASK_DEFAULTS, WAIT
from catherd.spec.models import Price
from catherd.store.database import Transaction

REPLY_CAP = 4096  # reserved for a reply when the model's settings give no max_tokens
SMALLEST_REPLY = 16
PATIENCE = 5.0  # with what other runs hold, since their processes may have died
_ADD = (
    "INSERT INTO counters VALUES (?, ?, ?, ?) ON CONFLICT (account, name)"
    " DO UPDATE SET used = counters.used + excluded.used, held = counters.held + excluded.held"
)


def exhausted(label: str, name: str, cap: float) -> Failure:
    what = f"calls of {name[6:]}" if name.startswith("calls.") else name.replace("_", " ")
    return Failure("budget", f"the limit on {what} for {label} ({cap:g}) leaves no room to go on")


def charge(tx: Transaction, accounts: Sequence[Account], amounts: Mapping[str, float]) -> Failure | None:
    """Take all of the amounts from every account that limits them, or take nothing and say why."""
    lines = _lines(tx, accounts, list(amounts))
    for _, name, label, cap, used, _ in lines:
        if used + amounts[name] > cap:
            return exhausted(label, name, cap)
    tx.execute_many(_ADD, [(account, name, amounts[name], 0) for account, name, *_ in lines])
    return None


def _lock(tx: Transaction, accounts: Sequence[Account]) -> None:
    """Always all of them, the widest first, so that no two transactions wait for each other."""
    for account in accounts:
        tx.lock(account.id)


def _lines(
    tx: Transaction, accounts: Sequence[Account], names: Sequence[str]
) -> list[tuple[str, str, str, float, float, float]]:
    """Each limited counter as account, name, label, cap, used and held."""
    lines = []
    _lock(tx, accounts)
    for account in accounts:
        key = f"{account.id}@{tx.now // account.per:.0f}" if account.per else account.id
        for name in names:
            if name in account.caps:
                rows = tx.execute("SELECT used, held FROM counters WHERE account = ? AND name = ?", key, name)
                used, held = rows[0] if rows else (0, 0)
                lines.append((key, name, account.label, account.caps[name], used, held))
    return lines


class Budget:
    """One task's own limits, counted in memory from its journal, and the accounts that it shares with others."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.caps: Mapping[str, float] = {}
        self._agent: str | None = None
        self._used: dict[str, float] = defaultdict(float)

    def assign(self, agent: Agent, contract: Contract) -> None:
        """The contract's limits hold over all attempts. An agent's, and the defaults, hold for that agent's own."""
        if agent.name != self._agent:
            self._agent, whole = agent.name, contract.limits.caps
            own = {name: cap for name, cap in TASK_DEFAULTS.items() if name not in whole} | agent.limits.caps
            self.caps = whole | {
                name: min(self._used[name] + cap, whole.get(name, math.inf)) for name, cap in own.items()
            }

    async def reserve(self, key: str, talk: Conversation, model: Model) -> Asked:
        """Journal a model call with its allowance, once there is room for it."""
        task, began, pause = self._task, time.monotonic(), 0.005
        while True:
            task.guard()
            found = await task.mailbox.commit(
                lambda post: self._reserve(post, key, talk, model, time.monotonic() - began)
            )
            if isinstance(found, Failure):
                raise found
            if found:
                return found
            if time.monotonic() - began > (WAIT if task.wait_limit is None else task.wait_limit):
                raise Failure("wait_limit", "other tasks held the budget for longer than `limits.wait`")
            with task.paused():
                await asyncio.sleep(pause := min(pause * 2, 0.25))

    async def left(self) -> dict[str, float]:
        """What remains under the tightest limit on each amount."""
        task, names = self._task, ("model_calls", "tokens", "cost")
        found = {name: self.caps.get(name, math.inf) - self._used[name] for name in names}
        for _, name, _, cap, used, held in await task.mailbox.commit(lambda p: _lines(p.tx, task.accounts, names)):
            found[name] = min(found[name], cap - used - held)
        return found

    def settle(self, post: Post, asked: Asked, usage: Usage) -> None:
        spent = {"tokens": usage.input_tokens + usage.output_tokens, "cost": usage.cost or 0}
        if asked.held:
            _lock(post.tx, self._task.accounts)
        post.tx.execute_many(_ADD, [(account, name, spent[name], -held) for account, name, held in asked.held])

    def count(self, usage: Usage) -> None:
        self._task.usage += usage
        self._used["model_calls"] += usage.model_calls
        self._used["tokens"] += usage.input_tokens + usage.output_tokens
        self._used["cost"] += usage.cost or 0

    def refusal(self, tool: str, agent: str) -> Failure | None:
        """Why the task's own limits leave no room for another call."""
        for name in self._amounts(tool, agent).keys() & self.caps.keys():
            if self._used[name] + 1 > self.caps[name]:
                return exhausted("this task", name, self.caps[name])
        return None

    async def admit(self, key: str, tool: str, agent: str) -> Failure | None:
        """Count one tool call against every limit and quota, once however often the task is replayed."""
        amounts, mailbox = self._amounts(tool, agent), self._task.mailbox
        if refusal := self.refusal(tool, agent):
            return refusal
        self.count_call(tool, agent)
        if key in mailbox.records or not any(
            name in account.caps for account in self._task.accounts for name in amounts
        ):
            return None

        def work(post: Post) -> Failure | None:
            if not (refusal := charge(post.tx, self._task.accounts, amounts)):
                mailbox.write(key, "charge", None)
            return refusal

        if refusal := await mailbox.commit(work):
            self.count_call(tool, agent, -1)
        return refusal

    async def cpu_left(self) -> tuple[float, Failure] | None:
        """The sandbox time that the tightest limit leaves, and what to say once it is gone."""
        task = self._task
        lines = [("this task", self.caps["cpu"], self._used["cpu"])] if "cpu" in self.caps else []
        if any("cpu" in account.caps for account in task.accounts):
            lines += [line[2:5] for line in await task.mailbox.commit(lambda p: _lines(p.tx, task.accounts, ["cpu"]))]
        left = [(cap - used, exhausted(label, "sandbox CPU seconds", cap)) for label, cap, used in lines]
        return min(left, key=lambda each: each[0], default=None)

    def count_cpu(self, seconds: float) -> Callable[[Post], object]:
        """Count it for this task. The change to the shared accounts is for the caller to commit, once."""
        self._used["cpu"] += seconds
        return lambda post: post.tx.execute_many(
            _ADD, [(account, "cpu", seconds, 0) for account, *_ in _lines(post.tx, self._task.accounts, ["cpu"])]
        )

    def count_call(self, tool: str, agent: str, times: int = 1) -> None:
        self._task.usage.tool_calls += times
        for name in self._amounts(tool, agent):
            self._used[name] += times

    def _amounts(self, tool: str, agent: str) -> dict[str, float]:
        return {"tool_calls": 1, f"calls.{tool}": 1, f"calls.{agent}": 1}

    def _reserve(self, post: Post, key: str, talk: Conversation, model: Model, waited: float) -> Asked | Failure | None:
        """None means that there may be room once other tasks have settled."""
        task, names = self._task, ("model_calls", "tokens", "cost")
        if reason := task.reason_to_end():
            return reason
        lines = _lines(post.tx, task.accounts, names)
        lines += [("", name, "this task", self.caps[name], self._used[name], 0) for name in names if name in self.caps]
        for _, name, label, cap, used, _ in lines:
            if name == "model_calls" and used >= cap:
                return exhausted(label, name, cap)
        asked = Asked(cap=getattr(model, "max_tokens", None))
        if metered := [line for line in lines if line[1] != "model_calls"]:
            price: Price | None = getattr(model, "price", None)
            if price is None and any(line[1] == "cost" for line in metered):
                return Failure("budget", f"there is a limit on cost, and model '{model.name}' has no known price")
            asked.prompt, asked.cap = talk.estimate(), asked.cap or REPLY_CAP
            for account, name, label, cap, used, held in metered:
                if (room := _room(name, cap - used, asked.prompt, price)) < SMALLEST_REPLY:
                    return exhausted(label, name, cap)
                if waited > PATIENCE and not account.startswith(task.run.id):
                    room = max(_room(name, cap - used - held, asked.prompt, price), SMALLEST_REPLY)
                asked.cap = int(min(asked.cap, room))
            if any(
                _room(name, cap - used - held + 1e-12, asked.prompt, price) < asked.cap
                for _, name, _, cap, used, held in metered
            ):
                return None
            asked.cost = (asked.prompt * price.input + asked.cap * price.output) / 1e6 if price else None
            most = {"tokens": asked.prompt + asked.cap, "cost": asked.cost or 0}
            asked.held = [(account, name, most[name]) for account, name, *_ in metered if account]
        calls = [(account, name, 1, 0) for account, name, *_ in lines if account and name == "model_calls"]
        post.tx.execute_many(_ADD, calls + [(account, name, 0, held) for account, name, held in asked.held])
        task.mailbox.write(key, "ask", asked)
        return asked


def _room(name: str, left: float, prompt: int, price: Price | None) -> float:
    """The longest reply that fits in what is left."""
    if name == "tokens" or price is None:
        return left - prompt
    spare = left * 1e6 - prompt * price.input
    return spare / price.output if price.output else math.copysign(math.inf, spare)


def unanswered(asked: Asked) -> Reply:
    """What is charged for a call whose reply never came."""
    return Reply(input_tokens=asked.prompt, output_tokens=asked.cap or 0 if asked.prompt else 0, cost=asked.cost)


def charge_unanswered(post: Post, task: Task) -> None:
    """Settle the calls that a crash left open, where the task was stopped before its replay came to them."""
    for record in task.mailbox.mail:
        stem, _, number = record.key.rpartition(".ask")
        if record.kind == "ask" and (key := f"{stem}.reply{number}") not in task.mailbox.records:
            reply = unanswered(asked := record.read(Asked))
            task.mailbox.write(key, "reply", Replied(reply=reply, took=0.0, clock=task.clock, lost=True))
            Budget(task).settle(post, asked, Usage.of(reply))
