"""Python agents. They call tools through the same gate as models, and their output is verified in the same way."""

import asyncio
import copy
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, NoReturn

from catherd.bus import journal
from catherd.bus.mailbox import Fenced
from catherd.harness import effects, taint
from catherd.harness.gate import Gate
from catherd.harness.ledger import Origin
from catherd.harness.loop import declined
from catherd.harness.messages import DELEGATES, Call, Verdict
from catherd.harness.remote import ask_remote
from catherd.harness.stand_in import request_of
from catherd.harness.task import Escalated
from catherd.harness.verify import Answer, rejection, verify
from catherd.spec.agent import delegate_tool
from catherd.spec.errors import Failure, NotDone, StoreError
from catherd.spec.limits import SIZE
from catherd.spec.threads import invoke, is_async
from catherd.spec.values import digest, plain


class CallError(Exception):
    """A tool call was refused or failed. `refused` means that the tool never ran."""

    def __init__(self, call: Call) -> None:
        super().__init__(f"{call.tool} {'was refused' if call.refused else 'failed'}: {call.error}")
        self.refused = call.refused


class _Declined(NotDone):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class AgentTask:
    """What a Python agent is given."""

    def __init__(self, gate: Gate, attempt: str, idempotency_key: str) -> None:
        task = gate.task
        self.input: Any = gate.contract.input.build(copy.deepcopy(task.message.input))
        self.id, self.run_id, self.contract = task.id, task.run.id, gate.contract.name
        self.user, self.session = task.run.request.user, task.run.request.session
        cause = task.message.ancestry[-1] if task.message.ancestry else None
        self.topic = cause.via if cause and cause.task == task.id and cause.via != DELEGATES else None
        self.resources: Mapping[str, Any] = task.run.resources
        self.idempotency_key = idempotency_key
        self._gate, self._attempt = gate, attempt
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._counts: Counter[str] = Counter()
        self._flying: set[asyncio.Task[list[Call]]] = set()
        self._ended = False
        # The effects that an earlier life of this body asked for, and this one has not come to yet.
        self._expected: dict[str, set[str]] = {}
        for record in task.mailbox.mail:
            if record.kind == "intent" and record.key.startswith(f"{attempt}."):
                self._expected.setdefault(record.value, set()).add(record.key)

    def call(self, tool: Any, args: Mapping[str, Any] | None = None, /, **keywords: Any) -> Any:
        """Call a granted tool and give its result, or raise CallError. Await it in an async agent."""
        return self._bridge(self._call(getattr(tool, "name", tool), {**(args or {}), **keywords}))

    def emit(self, topic: str, payload: Any = None, *, key: str | int | None = None, id: str | None = None) -> Any:
        """Emit an event. Those with one `key` reach each subscriber in order, and those with one `id` are one."""
        given = {"topic": topic, "payload": {} if payload is None else payload, "key": key, "id": id}
        return self.call("emit", {name: value for name, value in given.items() if value is not None})

    def delegate(self, contract: str, input: Any = None, *, sources: Sequence[str] | None = None) -> Any:
        """Give a task out, and give its output. Several that are awaited together run in parallel."""

        async def work() -> Any:
            attached = {} if sources is None else {"sources": list(sources)}
            done = await self._call(delegate_tool(contract), {"input": {} if input is None else input, **attached})
            return (await self._call("read_report", {"task": done["task"]}))["output"]

        return self._bridge(work())

    def escalate(self, reason: str) -> NoReturn:
        """Hand the task over to a person."""
        raise _Declined(Failure("escalated", reason))

    def decline(self, reason: str, missing: Sequence[str] = ()) -> NoReturn:
        """Give the task up, having changed nothing except through `call`."""
        raise _Declined(declined(reason, list(missing)))

    def _bridge(self, work: Coroutine[Any, Any, Any]) -> Any:
        """An async agent awaits the work, and a sync one, on its own thread, blocks on it."""
        if threading.get_ident() == self._thread:
            return work
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _ask_remote(self) -> Answer:
        if isinstance(answer := await ask_remote(self._gate, self.idempotency_key), Failure):
            raise _Declined(answer)
        return answer

    async def _call(self, name: str, args: dict[str, Any]) -> Any:
        task = self._gate.task
        if self._ended:
            raise Failure("agent_error", "the task has ended")
        try:
            args = plain(args, self._gate.contract.limits.size or SIZE)
        except ValueError as error:
            self._counts["unfit"] += 1
            key = f"{self._attempt}.unfit.{self._counts['unfit']}"
            raise CallError(self._gate.refuse(key, name, None, f"args {error}")) from None
        # Keyed by content, a replayed call finds its record in whatever order concurrent calls come.
        self._counts[mark := digest(name, args)[:12]] += 1
        key = f"{self._attempt}.{mark}.{self._counts[mark]}"
        self._refuse_divergence(key, name)
        self._flying.add(flight := asyncio.create_task(self._gate.call([(key, name, args)])))
        flight.add_done_callback(self._landed)
        [call] = await asyncio.shield(flight)
        await task.mailbox.flush()
        if not call.ok:
            raise CallError(call)
        return copy.deepcopy(call.result)

    def _refuse_divergence(self, key: str, name: str) -> None:
        """An agent that is replayed with other arguments, such as a new random id, would have the effect again."""
        mailbox, tool = self._gate.task.mailbox, self._gate.tools.get(name)
        if tool is None or tool.effect == "read":
            return None
        if f"{key}.intent" in mailbox.records:
            return self._expected.get(name, set()).discard(f"{key}.intent")
        if self._expected.get(name):
            raise Failure("diverged", f"on replay the agent called {name} with other arguments than before")
        return mailbox.write(f"{key}.intent", "intent", name)

    def _landed(self, flight: asyncio.Task[list[Call]]) -> None:
        if flight.cancelled() or not flight.exception():
            self._flying.discard(flight)

    async def _end(self, wait: bool) -> None:
        """No call outlives the body unrecorded, and a failure that the body swallowed still counts."""
        self._ended = True
        for flight in () if wait else self._flying:
            flight.cancel()
        if wait and self._flying:
            await asyncio.wait(flights := list(self._flying))
            for flight in flights:
                flight.result()


async def entry_point(body: Any) -> Callable[..., Any]:
    """What to call with the task. A class is made anew each time."""
    made = await invoke(body) if inspect.isclass(body) else body
    return getattr(made, "run", made) if made is not body else body  # type: ignore[no-any-return]


async def run_code(gate: Gate, attempt: str) -> Verdict:
    task, agent = gate.task, gate.agent
    body: Any = agent.body
    method = getattr(body, "run", None) or body.__call__ if inspect.isclass(body) else body
    handles: list[AgentTask] = []

    async def act(idempotency_key: str) -> dict[str, Any]:
        handles.append(handle := AgentTask(gate, attempt, idempotency_key))
        try:
            answer = await invoke(await entry_point(body), handle)
            answer = answer if isinstance(answer, Answer) else Answer(answer)
        except _Declined as refusal:
            return {"failure": (refusal.failure.code, refusal.failure.message)}
        except CallError as error:
            # The gate knows what became of the call, so the error leaves nothing in doubt that it has not asked about.
            return {"failure": ("tool_error", str(error))}
        try:
            return vars(answer) | {"output": plain(answer.output, gate.contract.limits.size or SIZE)}
        except ValueError as error:
            return {"failure": ("invalid_output", f"output {error}")}

    task.step = f"the code of {agent.name}"
    key = f"{attempt}.verdict"
    ended: dict[str, Any] = {"output": None}
    if key not in task.mailbox.records:
        try:
            ended = await _run_body(gate, attempt, act, is_async(method))
        except BaseException as error:
            for handle in handles:
                await handle._end(wait=isinstance(error, Failure))
            raise
        for handle in handles:
            await handle._end(wait=True)
    _recall(gate, attempt)
    if "failure" in ended:
        raise (Escalated if ended["failure"][0] == "escalated" else Failure)(*ended["failure"])
    verdict = await verify(task, gate.contract, key, Answer(**ended))
    if verdict.failed:
        raise rejection(verdict)
    return verdict


async def _run_body(gate: Gate, attempt: str, act: Any, cancellable: bool) -> dict[str, Any]:
    task, agent = gate.task, gate.agent
    key = f"{digest(agent.name, request_of(task.message))}:{digest(task.id)}"
    if agent.effect != "read":
        await taint.clear_body(task, agent, gate.contract)
    if task.run.stand_in and (ended := await task.run.stand_in.body(gate, attempt)):
        return ended
    if agent.effect == "read":
        await task.mailbox.flush()
        try:
            return dict(await task.attend(act(digest(task.run.id, key))))
        except Failure, StoreError, Fenced:
            raise
        except Exception as error:
            raise Failure(
                "not_done" if isinstance(error, NotDone) and not agent.url else "agent_error", effects.explain(error)
            ) from None
    effect = effects.Effect(
        key, "agent", agent.name, None, act, None, agent.effect == "idempotent", cancellable=cancellable
    )
    entry = await effects.perform(task, attempt, effect)
    if entry.state != "done":
        task.guard()
        is_own_word = entry.state == "not_done" and not entry.settled and not agent.url
        raise Failure("not_done" if is_own_word else "agent_error", entry.error or "it did not run")
    if entry.origin and entry.step != f"{task.id}#{attempt}":
        await _bring_calls(gate, attempt, entry.origin)
    return {"output": entry.result} if entry.settled else dict(entry.result)


async def _bring_calls(gate: Gate, attempt: str, origin: Origin) -> None:
    """The body ran in an earlier run, and this one's checks must see the calls that it made there."""
    mailbox = gate.task.mailbox
    records = await mailbox.commit(lambda post: journal.of_task(post.tx, origin.run, origin.task))
    for record in (each for each in records if each.kind == "call"):
        key, call = f"{attempt}.earlier.{record.key}", record.read(Call)
        if call.agent == gate.agent.name and key not in mailbox.records:
            call.again = True
            mailbox.write(key, "call", call)


def _recall(gate: Gate, attempt: str) -> None:
    """A body that is not run again still made its calls, and the checks must see them."""
    for record in list(gate.task.mailbox.records.values()):
        if record.kind == "call" and record.key not in gate.task.calls:
            if record.key.startswith(f"{attempt}."):
                gate.recall(record.key, record.read(Call))
            elif gate.agent.effect == "once" and (call := record.read(Call)).agent == gate.agent.name:
                gate.task.calls[record.key] = call  # from the attempt in which the body ran
