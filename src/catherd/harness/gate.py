"""The gate stands before every tool: known, granted, valid, grounded, within budget and approved."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from catherd.harness import effects, taint
from catherd.harness.budget import Budget
from catherd.harness.evidence import evidence, load_tables
from catherd.harness.grounding import Grounding
from catherd.harness.messages import Call, Review
from catherd.harness.own import OwnTool
from catherd.harness.reviews import decision, raise_review, was_raised
from catherd.harness.scratch import Scratch
from catherd.harness.screening import screen, withhold
from catherd.harness.task import Task
from catherd.spec import grants
from catherd.spec.agent import Agent
from catherd.spec.contract import VERIFYING, Contract
from catherd.spec.errors import Failure, NotDone, unknown
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.limits import SIZE
from catherd.spec.schema import Json, referred
from catherd.spec.threads import in_thread, invoke, is_async
from catherd.spec.tool import Tool, ToolContext, context_parameter
from catherd.spec.values import brief, decode, digest, plain
from catherd.tools.workshop import Bench

MAX_PARALLEL = 16


class Refused(Exception):
    """The gate will not let a call through. The reason goes back to the agent."""


@dataclass
class Ticket:
    """A call that has passed the first tests, and may still wait for its approval."""

    key: str
    tool: Tool
    args: dict[str, Any]
    review: Review | None = None

    @property
    def can_overlap(self) -> bool:
        return self.tool.effect == "read" and not self.review and not self.tool.is_sandboxed


def bind(
    task: Task, function: Callable[..., Any], sources: Any, /, *args: Any, **keywords: Any
) -> Callable[[str], Awaitable[Any]]:
    """A user's function with its arguments, waiting only for its idempotency key."""
    return _bound(task, function, context_parameter(function), sources, Bench(task.run.workshop), args, keywords)


def _bound(
    task: Task,
    function: Callable[..., Any],
    parameter: str | None,
    sources: Any,
    bench: Bench,
    args: Any,
    keywords: dict[str, Any],
) -> Callable[[str], Awaitable[Any]]:
    run = task.run

    def start(key: str) -> Awaitable[Any]:
        if not parameter:
            return invoke(function, *args, **keywords)
        request = run.request
        context = ToolContext(key, run.id, task.id, request.user, request.session, run.resources, sources, bench)
        return invoke(function, *args, **keywords, **{parameter: context})

    return start


class Gate:
    def __init__(self, task: Task, agent: Agent, contract: Contract, budget: Budget) -> None:
        self.task, self.agent, self.contract, self.budget = task, agent, contract, budget
        self.tools, self.sources = task.grants(agent, contract)
        self.can_wait = not agent.body or agent.effect != "once"
        self._turn, self._scratch = asyncio.Lock(), Scratch(task.mailbox)
        self.tools |= task.own_tools(self)
        if task.message.tentative:  # work that may be thrown away gets no effects
            self.tools = {name: tool for name, tool in self.tools.items() if tool.effect == "read"}
        for name in (name for name, files in task.run.sources.items() if files.declared.untrusted):
            # Grounding brings a source's text in, whether the agent is granted it or not.
            grounded = (
                expression(rule.text, VERIFYING).reads.get("sources", ()) for rule in contract.grounding.values()
            )
            if name in self.sources or any(name in names or None in names for names in grounded):
                task.tainted.add(f"source {name}")

    def grounding(self, root: str) -> Grounding:
        return Grounding(root, self.contract.grounding)

    async def call(self, requests: Sequence[tuple[str, str, Any]]) -> list[Call]:
        """Deal with the calls of one turn, each given as its key, tool and arguments.

        Every approval is asked for at once. Reads run together, and anything else in the order given.
        """
        # The calls of one turn were chosen before any of their results was seen.
        tainted = frozenset(self.task.tainted)
        admitted = [await self._admit(*request, tainted) for request in requests]
        tickets = [each for each in admitted if isinstance(each, Ticket)]
        if len(tickets) > 1 and all(each.can_overlap for each in tickets):
            for at in range(0, len(tickets), MAX_PARALLEL):
                ended = await asyncio.gather(*map(self._pass, tickets[at : at + MAX_PARALLEL]), return_exceptions=True)
                for error in (each for each in ended if isinstance(each, BaseException)):
                    raise error
        else:
            for ticket in tickets:
                await self._pass(ticket)
        # The order of the evidence must not depend on which read came back first.
        calls = {key: self.task.calls.pop(key) for key, _, _ in requests}
        self.task.calls |= calls
        return list(calls.values())

    def recall(self, key: str, call: Call) -> Call:
        """Take a call from the journal."""
        if not call.refused and not call.again and key not in self.task.calls:
            self.budget.count_call(call.tool, self.agent.name)
            if "cpu" in call.resources:
                self.budget.count_cpu(call.resources["cpu"])
                self._scratch.recall(key)
        if call.untrusted:
            self.task.tainted.add(f"tool {call.tool}")
        self.task.catch_up(call.clock)
        self.task.calls[key] = call
        return call

    def refuse(self, key: str, name: str, args: Any, reason: str) -> Call:
        if call := self.task.mailbox.get(key, Call):
            return self.recall(key, call)
        return self._record(key, Call(tool=name, args=args, ok=False, error=reason, refused=True))

    async def _admit(self, key: str, name: str, sent: Any, tainted: frozenset[str]) -> Ticket | Call:
        task = self.task
        if call := task.mailbox.get(key, Call):
            return self.recall(key, call)
        task.step = f"the call of {brief(name, 64)}"
        try:
            if name not in self.tools:
                raise Refused(unknown("tool", name, self.tools))
            tool = self.tools[name]
            ticket = Ticket(key, tool, await self._valid(tool, sent))
            if tool.effect != "read" or tool.approval:
                await self._ask_if_needed(ticket, tainted)
            return ticket
        except Refused as refusal:
            return self.refuse(key, name, sent, str(refusal))

    async def _ask_if_needed(self, ticket: Ticket, tainted: frozenset[str]) -> None:
        task, tool = self.task, ticket.tool
        if tainted and not self.can_wait:
            tainted -= taint.cleared(task, self.agent, self.contract)
        is_suspect = tainted and tool.effect != "read" and not _covers(tool, self.contract.when_tainted, ticket.args)
        subject = digest(task.id, ticket.key, tool.name, ticket.args)
        if not (is_suspect or self._needs_approval(ticket) or was_raised(task, subject)) or await self._is_done(ticket):
            return
        why = taint.warning(tainted) if tainted else ""
        if not self.can_wait:
            raise Refused(f"it needs approval, and a Python agent can wait only if it is declared `effect: read`.{why}")
        question = f"May {self.agent.name} call {tool.name}({brief(ticket.args, 2000)})?{why}"
        about: dict[str, Any] = {"tool": tool.name, "args": ticket.args, "schema": tool.arguments.json}
        ticket.review = raise_review(task, subject, "approval", question, tool.approval_expires, **about)

    async def _valid(self, tool: Tool, sent: Any) -> dict[str, Any]:
        if not isinstance(sent, dict):
            raise Refused("the arguments are not a valid JSON object")
        try:
            args = unwrapped(plain(sent, self.contract.limits.size or SIZE), tool.arguments.json)
        except ValueError as error:
            raise Refused(f"args {error}") from None
        if (grounding := self.grounding(tool.name)).rules:
            await load_tables(self.task, [rule.source for rule in grounding.rules])
            # With the defaults filled in, leaving an argument out is no way around its rule.
            args, results = grounding.apply(args, evidence(self.task), tool.arguments.defaults)
            if breaches := [result.detail or "" for result in results if not result.ok]:
                raise Refused("; ".join(breaches))
        if problems := tool.arguments.problems(args, "args"):
            raise Refused("; ".join(problems))
        args = tool.completed(args)
        return self._in_scope(tool, args, tool.scope) if tool.scope else args

    def _in_scope(self, tool: Tool, args: dict[str, Any], name: str) -> dict[str, Any]:
        """The tool gets the path in the very spelling that was checked."""
        agent, contract, given = self.agent, self.contract, args.get(name)
        try:
            path = grants.relative(given if isinstance(given, str) else "")
        except ValueError as error:
            raise Refused(f"args.{name}: {error}") from None
        limits = [[scope or tool.default_scope for scope in grants.scopes(tool, agent.tool_names)]]
        above = self.task.message
        limits += [list(grants.scopes(tool, each)) for each in (contract.tools, *above.ceilings) if each is not None]
        for allowed in limits:
            if not any(grants.within(path, scope) for scope in allowed):
                raise Refused(f"args.{name}: {path} is outside what is granted: {', '.join(map(str, allowed))}")
        for scope in grants.scopes(tool, (*agent.forbidden_tools, *contract.forbidden_tools, *above.forbidden)):
            if grants.within_any_spelling(path, scope):
                raise Refused(f"args.{name}: {scope} is forbidden")
        return args | {name: path}

    def _needs_approval(self, ticket: Ticket) -> bool:
        if not isinstance(condition := ticket.tool.approval, str):
            return condition
        try:
            return expression(condition, ("args",)).holds({"args": ticket.tool.validated(ticket.args)})
        except ExpressionError:
            return True

    def _effect_key(self, ticket: Ticket) -> str:
        tool = ticket.tool
        if tool.repeat or (self.task.run.stand_in and self.task.run.stand_in.is_exact):
            return digest(tool.name, self.task.id, ticket.key)
        args = tool.validated(ticket.args, chosen=not tool.key)
        try:
            return digest(tool.name, expression(tool.key, ("args",)).evaluate({"args": args}) if tool.key else args)
        except ExpressionError as error:
            raise Refused(f"the tool's key `{tool.key}` cannot be evaluated: {error}") from None

    async def _is_done(self, ticket: Ticket) -> bool:
        """Whether some other call has had this effect, which then needs neither approval nor budget."""
        if ticket.tool.effect != "once":
            return False
        entry = await effects.already_done(self.task, self._effect_key(ticket))
        return entry is not None and entry.step != f"{self.task.id}#{ticket.key}"

    async def _pass(self, ticket: Ticket) -> Call:
        try:
            if ticket.can_overlap:
                call = await self._run(ticket)
            else:
                async with self._turn:
                    call = await self._run(ticket)
        except Refused as refusal:
            call = Call(tool=ticket.tool.name, args=ticket.args, ok=False, error=str(refusal), refused=True)
        return self._record(ticket.key, call)

    async def _run(self, ticket: Ticket) -> Call:
        task, tool, proposed = self.task, ticket.tool, None
        task.step = f"the call of {tool.name}"
        if ticket.review:
            made = await decision(task, ticket.review)
            if not made.yes:
                raise Refused(f"it was not approved: {made.reason or 'no reason was given'}")
            if made.value is not None and (edited := await self._valid(tool, made.value)) != ticket.args:
                proposed, ticket.args = (self._effect_key(ticket), ticket.args), edited
        is_free, bench = await self._is_done(ticket), Bench(task.run.workshop, files=self._scratch.files)
        if tool.is_sandboxed and not is_free and (left := await self.budget.cpu_left()):
            bench.cpu_left, exhausted = left
            if bench.cpu_left <= 0:
                raise Refused(exhausted.message)
        if not is_free and (refusal := await self.budget.admit(f"{ticket.key}.charge", tool.name, self.agent.name)):
            raise Refused(refusal.message)
        call, began = Call(tool=tool.name, args=ticket.args, ok=False, edited=bool(proposed)), time.monotonic()
        if isinstance(tool, OwnTool):
            call.result, call.ok = await tool.function(ticket.key, ticket.args), True
            return call
        given = task.run.stand_in and await task.run.stand_in.call(task, ticket.key, tool, ticket.args)
        act, is_own_result = partial(_outcome, given) if given else self._action(tool, ticket.args, bench), True
        if tool.effect == "read":
            await task.mailbox.flush()
            task.guard()
            await self._read(call, tool, act(digest(task.run.id, task.id, ticket.key)))
        else:
            reconcile = tool.reconcile and bind(task, tool.reconcile, self.sources, dict(ticket.args))
            effect = effects.Effect(
                *(self._effect_key(ticket), "tool", tool.name, ticket.args, act, tool.timeout),
                *(tool.effect == "idempotent", reconcile, proposed, bool(tool.sandbox) or is_async(tool.function)),
            )
            entry = await effects.perform(task, ticket.key, effect)
            call.ok, call.args, call.error = entry.state == "done", entry.args, entry.error
            call.result, call.again = entry.result if call.ok else None, entry.step != f"{task.id}#{ticket.key}"
            if call.again and not is_free:
                self.budget.count_call(tool.name, self.agent.name, -1)
            is_own_result = not entry.settled and not (reconcile and call.result is True)
            if tool.failure and (error := tool.failure(call.result)):
                call.ok, call.result, call.error = False, None, brief(error, 2000)
        call.took, call.untrusted, call.resources = round(time.monotonic() - began, 4), tool.untrusted, bench.used
        if (tool.returns or self.contract.guards) and not given:
            await screen(task, tool, call, self.contract.guards, is_own_result=is_own_result)
        if tool.is_sandboxed and call.ok and not given and (problem := self._scratch.keep(ticket.key, bench.files)):
            withhold(tool, call, problem)
        return call

    def _action(self, tool: Tool, args: dict[str, Any], bench: Bench) -> Callable[[str], Awaitable[Any]]:
        if not tool.sandbox:
            return _bound(self.task, tool.function, tool.context, self.sources, bench, (), tool.keywords(args))
        from catherd.tools.sandbox.own import call_inside

        return lambda _: call_inside(tool, args, self.sources, bench)

    async def _read(self, call: Call, tool: Tool, work: Awaitable[Any]) -> None:
        try:
            call.result, call.ok = effects.as_result(await self.task.attend(work, tool.timeout)), True
            if tool.choices:
                call.sources = await self.task.attend(
                    in_thread(lambda: {n: f.version for n, f in self.sources.items()})
                )
        except Failure:
            raise
        except Exception as error:
            call.ok, call.error = False, brief(effects.explain(error), 2000)

    def _record(self, key: str, call: Call) -> Call:
        call.clock, call.agent = round(self.task.clock, 4), self.agent.name
        charge = self.budget.count_cpu(call.resources["cpu"]) if "cpu" in call.resources else None
        self.task.mailbox.write(key, "call", call, charge)
        if call.untrusted:
            self.task.tainted.add(f"tool {call.tool}")
        self.task.calls[key] = call
        return call


async def _outcome(given: Call, _: str) -> Any:
    if not given.ok:
        raise NotDone(given.error)
    return given.result


def _covers(tool: Tool, patterns: Sequence[str], args: dict[str, Any]) -> bool:
    return any(grants.within(args.get(tool.scope or "", ""), scope) for scope in grants.scopes(tool, patterns))


def unwrapped(args: dict[str, Any], schema: Json) -> dict[str, Any]:
    """Decode a field that holds JSON text, but only where the schema wants an object or a list and not text."""
    for name, value in args.items():
        if (
            isinstance(value, str)
            and value[:1] in ("{", "[")
            and isinstance(node := schema.get("properties", {}).get(name), dict)
        ):
            kinds = {kind for branch in node.get("anyOf", [node]) for kind in _kinds(branch, schema)}
            if kinds and kinds <= {"object", "array", "null"}:
                with suppress(ValueError, RecursionError):
                    args[name] = plain(decode(value), SIZE)
    return args


def _kinds(node: Any, root: Json) -> list[str]:
    if isinstance(node, dict) and "$ref" in node:
        node = referred(root, node["$ref"])
    kinds = node.get("type", "any") if isinstance(node, dict) else "any"
    return [kinds] if isinstance(kinds, str) else list(kinds)
