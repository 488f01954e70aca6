"""The public names. Import them from `catherd`."""

from catherd.flow.runs import Result
from catherd.harness.code import AgentTask, CallError
from catherd.harness.messages import Report, Review, Usage
from catherd.harness.verify import Answer
from catherd.models.base import Model, ModelError, Reply, Request, ToolCall
from catherd.spec.contract import Check, Contract, Ground, Recovery
from catherd.spec.errors import CatherdError, InputError, NotDone, NotFoundError, StoreError, TeamError, UsageError
from catherd.spec.guards import Blocked, Guard
from catherd.spec.limits import Limits
from catherd.spec.sandbox import Sandbox
from catherd.spec.settings import Resource, Source
from catherd.spec.tool import Tool, ToolContext, tool
from catherd.spec.workflow import Step, Workflow
from catherd.team import Agent, Team
from catherd.tools.declared import built_in, mcp_tools

__all__ = [
    "Agent",
    "AgentTask",
    "Answer",
    "Blocked",
    "CallError",
    "CatherdError",
    "Check",
    "Contract",
    "Ground",
    "Guard",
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
    "Sandbox",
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
    "built_in",
    "mcp_tools",
    "tool",
]
