"""Which of the harness's own tools an agent gets."""

from collections.abc import Iterator
from typing import Any

from catherd.flow.delegation import delegation_tools
from catherd.flow.events import emit_tool
from catherd.harness.context import context_tools
from catherd.harness.gate import Gate
from catherd.harness.memory import memory_tools
from catherd.harness.own import OwnTool, own_tool
from catherd.harness.task import Escalated
from catherd.spec.values import brief


def own_tools(gate: Gate) -> dict[str, OwnTool]:
    if not gate.agent.own_tools:
        return {}
    makers = (emit_tool, delegation_tools, context_tools, memory_tools, _escalation)
    forbidden = gate.contract.forbidden_tools
    return {tool.name: tool for make in makers for tool in make(gate) if tool.name not in forbidden}


def _escalation(gate: Gate) -> Iterator[OwnTool]:
    async def escalate(key: str, args: dict[str, Any]) -> None:
        raise Escalated("escalated", brief(args["reason"], 2000))

    if gate.agent.escalates:
        yield own_tool(
            escalate, "escalate", "Hand the task over to a person.", {"reason": {"type": "string"}}, acts=True
        )
