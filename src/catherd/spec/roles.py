"""Contracts that any agent can be given without declaring them, under names such as `chat:clerk`."""

from functools import cache
from typing import Any

from catherd.spec.contract import Contract

CHAT, ACCEPT, ARBITRATE = "chat", "accept", "arbitrate"
ROLES = (CHAT, ACCEPT, ARBITRATE)
WAIT = "wait:"  # the contract of a task that only waits for an event
_TEXT = {"type": "string"}


def _object(**fields: Any) -> dict[str, Any]:
    return {"type": "object", "required": list(fields), "properties": fields}


@cache
def role(kind: str, agent: str) -> Contract:
    declared: dict[str, dict[str, Any]] = {
        CHAT: {"objective": "${{ input.message }}", "input": _object(message=_TEXT), "output": _TEXT},
        ACCEPT: {
            "objective": "Decide whether the output meets the objective. If it does not, say what must change.",
            "output": _object(reason=_TEXT, accepted={"type": "boolean"}),
        },
        ARBITRATE: {
            "objective": "These agents gave different outputs for one task. Decide whose is right, and say why.",
            "output": _object(reason=_TEXT, agent=_TEXT),
            "grounding": {"output.agent": {"one_of": "input.reports.map(report, report.agent)"}},
        },
        "wait": {"output": {}},
    }
    return Contract(f"{kind}:{agent}", **declared[kind])
