"""The public names. Import them from `catherd`."""

from catherd.flow.runs import Result
from catherd.harness.code import AgentTask, CallError
from catherd.harness.messages import Report, Review, Usage
from catherd.harness.verify import Answer
from catherd.models.base import Model, ModelError, Reply, Request, ToolCall
from catherd.spec.contract import Check, Contract, Ground, Recovery
from catherd.spec.errors import CatherdError, InputError, NotDone, NotFoundError, StoreError, TeamError, UsageError
from catherd.spec.limits import Limits
from catherd.spec.settings import Resource, Source
from catherd.spec.tool import Tool, ToolContext, tool
from catherd.spec.workflow import Step, Workflow
from catherd.team import Agent, Team

__all__ = [
    "Agent",
    "AgentTask",
    "Answer",
    "CallError",
    "CatherdError",
    "Check",
    "Contract",
    "Ground",
    "InputError",
    "Limits",
    "Model",
    "ModelError",
    "NotDone",
    "NotFoundError",
    "Recovery",
    "Reply",
    "Report",
    "Request",
    "Resource",
    "Result",
    "Review",
    "Source",
    "Step",
    "StoreError",
    "Team",
    "TeamError",
    "Tool",
    "ToolCall",
    "ToolContext",
    "Usage",
    "UsageError",
    "Workflow",
    "tool",
]
