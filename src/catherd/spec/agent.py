"""An agent handles contracts. It is a model with instructions, or Python code."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema
from pydantic.dataclasses import dataclass

from catherd.spec import code
from catherd.spec.fields import DECLARED, Code, Flag, Listed
from catherd.spec.limits import Limits
from catherd.spec.together import ContextView, DeclaredMemory, Names
from catherd.spec.tool import Tool, tool
from catherd.spec.values import digest


def name_of(value: Any) -> str:
    return value if isinstance(value, str) else str(value.name)


def delegate_tool(contract: str) -> str:
    """Providers allow few characters in the name of a tool."""
    return f"delegate_{contract if contract.isascii() and len(contract) <= 55 else digest(contract)[:12]}"


async def remote(task: Any) -> Any:
    """The body of every agent that has a `url`."""
    return await task._ask_remote()


def _as_tool(value: Any) -> Any:
    if isinstance(value, str | Tool):
        return value
    if not callable(value):
        raise ValueError("should be the name of a tool")
    return tool(value)


def _as_name(value: Any) -> Any:
    if not isinstance(name := getattr(value, "name", value), str):
        raise ValueError("should be the name of a contract")
    return name


def _as_model(value: Any) -> Any:
    if not isinstance(value, str) and not hasattr(value, "complete"):
        raise ValueError("should be a name under `models`, or provider:name")
    return value


_TEXT = WithJsonSchema({"type": "string"})


@dataclass(frozen=True, config=DECLARED)
class Agent:
    """Who does the work, and the most that it may use for any contract."""

    name: str
    _: KW_ONLY
    instructions: str = ""
    model: Annotated[
        Any, BeforeValidator(_as_model), PlainSerializer(lambda m: m if isinstance(m, str) else "default"), _TEXT
    ] = "default"
    body: Code | None = Field(default=None, alias="run")
    effect: Literal["read", "idempotent", "once"] = "once"
    handles: Annotated[Sequence[Annotated[Any, BeforeValidator(_as_name), _TEXT]], Listed] = ()
    tools: Annotated[Sequence[Annotated[Any, BeforeValidator(_as_tool), PlainSerializer(name_of), _TEXT]], Listed] = ()
    forbidden_tools: Annotated[Sequence[str], Listed] = ()
    sources: Annotated[Sequence[str], Listed] = ()
    preload: Names = ()
    emits: Names = ()
    delegates: Names = ()
    escalates: Flag = False
    context: ContextView = field(default_factory=ContextView)
    memory: DeclaredMemory = None
    facts: Literal["read", "write"] | None = None
    url: str | None = None
    protocol: Literal["a2a"] | None = None
    token: str | None = Field(default=None, exclude=True, repr=False)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.url and not self.url.startswith(("http://", "https://", "${{")):
            raise ValueError("`url` should start with http:// or https://")
        if self.protocol and not self.url:
            raise ValueError("an A2A agent needs a `url`")
        if self.url and self.body not in (None, remote):
            raise ValueError("an agent has `run` or `url`, not both")
        if self.url:
            object.__setattr__(self, "body", remote)

    @cached_property
    def own_tools(self) -> tuple[str, ...]:
        """The tools of the harness's own that its declaration gives it."""
        given = {
            "emit": self.emits,
            "read_report": self.delegates,
            "escalate": self.escalates,
            "get_context": self.context.labels,
            "put_context": self.context.write,
            "remember": self.memory,
            "recall": self.memory and self.body,
            "read_facts": self.facts,
            "publish_fact": self.facts == "write",
        }
        return (*(name for name, is_given in given.items() if is_given), *map(delegate_tool, self.delegates))

    @cached_property
    def tool_names(self) -> tuple[str, ...]:
        return tuple(map(name_of, self.tools))

    @cached_property
    def fingerprint(self) -> str:
        return code.fingerprint(self.body)
