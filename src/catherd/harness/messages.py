"""What tasks send each other, and what they write to the journal."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from catherd.models.base import Reply
from catherd.spec.access import ReviewKind

Basis = Literal["verified", "degraded", "person"]
REPORT = "report:"  # with a child's name, the key of its report
DELEGATES = "(delegates)"  # stands where a topic would, and can be taken for none


def weakest(bases: Iterable[Basis | None]) -> Basis:
    found = set(bases)
    return "degraded" if "degraded" in found else "person" if "person" in found else "verified"


class Value(msgspec.Struct, kw_only=True, omit_defaults=True):
    pass


class Usage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    cost: float | None = 0.0  # None once any call has no known price

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.model_calls + other.model_calls,
            self.tool_calls + other.tool_calls,
            None if self.cost is None or other.cost is None else self.cost + other.cost,
        )

    @classmethod
    def of(cls, reply: Reply) -> Usage:
        return cls(reply.input_tokens, reply.output_tokens, 1, 0, reply.cost)


class Error(Value):
    code: str
    message: str
    task: str = ""  # where it began
    step: str = ""  # what that task was doing


class Account(Value):
    """Limits that several tasks draw on."""

    id: str
    label: str
    caps: dict[str, float]
    per: float | None = None


class Hop(Value):
    """A task among the causes of another. `via` is the topic or the delegation that started it."""

    task: str
    contract: str
    mark: str  # of its input
    agent: str | None = None
    via: str | None = None


class Message(Value):
    """The one envelope: of an event, of a task for a remote agent, of a dead letter."""

    id: str
    kind: Literal["task", "report", "event", "arbitration"]
    payload: Any = None
    contract: str | None = None
    version: str | None = None
    sender: str = ""
    receiver: str | None = None
    topic: str | None = None
    key: str | None = None  # orders and correlates events
    run: str = ""
    session: str | None = None
    parent: str = ""
    reply_to: str | None = None
    deadline: float | None = None
    hops: int = 0
    trace: str | None = None
    ancestry: list[Hop] = []
    tainted: list[str] = []


class Briefing(Value):
    known: list[str] = []
    notes: str = ""  # a summary of the chat before the turns that are kept
    chat: list[tuple[str, str]] = []


class Rerun(Value):
    """Marks a replay, a fork or an evaluation, and says what stands in for the outside."""

    of: str | None = None  # the run that it is a fork of
    task: str = ""
    position: int = 0  # in that run's journal, from which the fork is live
    effects: bool = False  # they really happen
    results: dict[str, Any] = {}  # of simulated effects, by tool or agent


class RunMessage(Value):
    """The first message of a run: the outside request."""

    name: str
    input: Any
    user: str
    session: str | None = None
    model: str | None = None
    event: Message | None = None  # in a run that an event from outside began, whose `name` is the topic
    labels: list[str] | None = None  # the only labels of the context that it may use
    sources: dict[str, list[str]] = {}
    resends: str | None = None  # the run that first left its event unhandled
    rerun: Rerun | None = None
    accounts: list[Account] = []


class TaskMessage(Value):
    """The first message of a task: one contract with one input, for one agent."""

    contract: str
    version: str
    agent: str
    input: Any
    accounts: list[Account] = []
    seconds: float | None = None  # the working time that its ancestors have left
    deadline: float | None = None
    wait: float | None = None
    lists: list[list[str]] = []  # the paths of the lists in its output whose items its parent wants as they arrive
    optional: bool = False  # its parent goes on if it fails, so it undoes its own effects
    ancestry: list[Hop] = []
    rival: bool = False  # one of several under arbitration
    remote: dict[str, Any] | None = None  # how to reach an agent that joined at run time
    tentative: bool = False  # its work may be thrown away, so it gets no effects
    tainted: list[str] = []  # the untrusted tools, sources and agents that its input derives from
    # The most that it may use, where a coordinator above it has less than its own agent.
    tools: list[str] | None = None
    sources: list[str] | None = None
    ceilings: list[list[str]] = []  # the grants of their contracts, whose path scopes hold too
    forbidden: list[str] = []


class Stop(Value):
    """Tells a task to end."""

    code: str
    message: str


class Asked(Value):
    """A model call, with the most that it may use. One with no reply was cut short, and is charged in full."""

    prompt: int = 0
    cap: int | None = None
    cost: float | None = None
    held: list[tuple[str, str, float]] = []


class Replied(Value):
    reply: Reply
    took: float
    clock: float
    lost: bool = False  # no reply came, and `reply` holds only what was charged


class Call(Value):
    """A call as the gate dealt with it. `args` are those that really ran."""

    tool: str
    args: Any
    ok: bool
    result: Any = None
    error: str | None = None
    refused: bool = False  # the gate did not let it through
    again: bool = False  # it had been done before, and was not run again
    edited: bool = False  # by the person who approved it
    agent: str = ""
    untrusted: bool = False  # its result taints the task
    resources: dict[str, Any] = {}  # what it used, such as a sandbox's CPU time
    sources: dict[str, Any] = {}
    took: float = 0.0
    clock: float = 0.0


class CheckResult(Value):
    check: str
    ok: bool
    detail: str | None = None


class Verdict(Value):
    output: Any
    checks: list[CheckResult]
    summary: str | None = None
    confidence: float | None = None
    basis: Basis = "verified"

    @property
    def failed(self) -> list[CheckResult]:
        return [result for result in self.checks if not result.ok]


class Evidence(Value):
    """Points to a successful call in the task's journal."""

    key: str
    tool: str
    args: str


class Report(Value):
    status: Literal["succeeded", "failed"]
    agent: str
    output: Any = None
    basis: Basis | None = None
    summary: str = ""
    confidence: float | None = None
    evidence: list[Evidence] = []
    sources: dict[str, Any] = {}
    checks: list[CheckResult] = []
    tools: list[str] = []
    tainted: list[str] = []
    usage: Usage = msgspec.field(default_factory=Usage)
    seconds: float = 0.0
    undone: bool = False  # it gave its default answer, and took its own effects back
    same_as: str | None = None  # the identical task that did the work
    error: Error | None = None


class Review(Value):
    """A question that waits for a person."""

    id: str
    kind: ReviewKind
    run_id: str
    task: str
    question: str
    tool: str | None = None
    args: Any = None
    schema: dict[str, Any] | None = None  # of the arguments or the output that the person may supply
    created: float = 0.0
    expires: float | None = None


class Decision(Value):
    """A person's reply. For an effect in doubt, yes means that it happened."""

    yes: bool
    by: str
    value: Any = None  # edited arguments, the effect's result, or the task's output
    reason: str | None = None
