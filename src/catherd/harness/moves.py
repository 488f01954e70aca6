"""The calls that make sense for a model now. A model that can constrain its decoding is held to them."""

import copy
import re
from contextlib import suppress
from typing import Any

from catherd.harness.evidence import evidence
from catherd.harness.gate import Gate
from catherd.harness.grounding import MAX_CHOICES
from catherd.harness.messages import Verdict
from catherd.harness.prompt import ANSWER, DECLINE, READ_ON, as_arguments
from catherd.models.base import Conversation
from catherd.spec.contract import VERIFYING
from catherd.spec.expression import ExpressionError, expression
from catherd.spec.schema import Json
from catherd.spec.tool import Tool

TRIES = 3


def moves(gate: Gate, talk: Conversation, rejected: Verdict | None, is_stuck: bool, was_cut: bool) -> dict[str, Json]:
    contract, seen = gate.contract, evidence(gate.task)
    offers = {offer.name: offer.parameters for offer in talk.tools}
    found: dict[str, Json] = {}
    for name, tool in gate.tools.items():
        schema = (
            None if gate.budget.refusal(name, gate.agent.name) else gate.grounding(name).narrowed(offers[name], seen)
        )
        if schema and (schema := _fresh(gate, tool, _with_choices(gate, tool, schema), is_stuck)):
            found[name] = schema
    if gate.agent.delegates and (schema := found.pop("read_report", None)):
        given = [c.result["task"] for c in gate.task.calls.values() if c.ok and c.tool.startswith("delegate_")]
        found |= {"read_report": schema | {"properties": {"task": {"enum": given}}}} if given else {}
    reads = {name for name in found if gate.tools[name].effect == "read"}
    grounding = gate.grounding("output")
    answer = grounding.narrowed(grounding.asked(contract.output.json), seen)
    if answer and all(name in seen["results"] for name in contract.must_call):
        found[ANSWER] = as_arguments(_keeping(_passing(gate, answer, seen), rejected), contract.output)
    if was_cut:
        found[READ_ON] = offers[READ_ON]
    # A small model gives up before it has looked. It is made to look first, but never to have an effect.
    owed = reads.intersection(contract.must_call) - seen["results"].keys()
    untried = reads - {call["tool"] for call in seen["calls"]} if ANSWER not in found or not seen["calls"] else ()
    return found if (owed or untried) and len(gate.task.calls) < TRIES else found | {DECLINE: offers[DECLINE]}


def _with_choices(gate: Gate, tool: Tool, schema: Json) -> Json:
    for name, choices in (tool.choices(gate.sources) if tool.choices else {}).items():
        node = schema["properties"].get(name)
        if node is not None and not choices and name not in schema.get("required", ()):
            del schema["properties"][name]
        elif node is not None and "enum" not in node and 0 < len(choices) <= MAX_CHOICES:
            node["enum"] = choices
    return schema


def _fresh(gate: Gate, tool: Tool, schema: Json, is_stuck: bool) -> Json | None:
    """Take out the calls that have succeeded since the last effect: an error message does not break such a loop."""
    made: list[dict[str, Any]] = []
    for call in gate.task.calls.values():
        if call.ok and call.tool == tool.name:
            made.append(call.args)
        elif call.ok and tool.effect == "read" and call.tool in gate.tools and gate.tools[call.tool].effect != "read":
            made.clear()
    calls = list(gate.task.calls.values())
    own = [call for call in calls if call.tool == tool.name]
    is_repeat = any(call.args == own[-1].args for call in own[:-1])
    if is_stuck and own and (own[-1] is calls[-1] or not own[-1].ok or is_repeat):
        return None
    if tool.repeat or not made:
        return schema
    free = [name for name, node in schema["properties"].items() if len(node.get("enum", "..")) > 1]
    if len(free) == 1 and "enum" in (node := schema["properties"][free[0]]):
        node["enum"] = [choice for choice in node["enum"] if all(args.get(free[0]) != choice for args in made)]
        return schema if node["enum"] else None
    return schema if free else None


def _passing(gate: Gate, schema: Json, seen: dict[str, Any]) -> Json:
    """Where a check is about one field alone, take out the choices that would fail it."""
    for check in (expression(check.cel, VERIFYING) for check in gate.contract.checks if check.cel):
        name, *others = check.reads.get("output") or [None]
        node = schema.get("properties", {}).get(name)
        if not others and isinstance(node, dict) and "enum" in node:
            with suppress(ExpressionError):
                node["enum"] = [c for c in node["enum"] if check.holds(seen | {"output": {name: c}})] or node["enum"]
    return schema


def _keeping(schema: Json, rejected: Verdict | None) -> Json:
    """In a repair, hold on to the fields that no failed check names: a small model spoils them otherwise."""
    if not rejected or not isinstance(rejected.output, dict) or any(r.check == "schema" for r in rejected.failed):
        return schema
    blamed = [set(re.findall(r"output\.(\w+)", result.check)) for result in rejected.failed]
    fields = schema.get("properties", {})
    if not all(names & fields.keys() for names in blamed):
        return schema
    schema = copy.deepcopy(schema)
    for name in (fields.keys() & rejected.output.keys()) - set().union(*blamed):
        schema["properties"][name] = {"const": rejected.output[name]}
    return schema
