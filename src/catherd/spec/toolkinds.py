"""What an entry under `tools` can declare: a function of the team's, or a built-in kind with its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.dataclasses import dataclass

from catherd.spec.errors import unknown
from catherd.spec.fields import DECLARED, Code, Duration, Flag, Listed, Positive, Shape
from catherd.spec.sandbox import DeclaredSandbox, Hosts, Sandbox, Size
from catherd.spec.tool import Effect

Texts = Annotated[Sequence[str], Listed]
Setting = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


def _network(text: str) -> str:
    import ipaddress

    return str(ipaddress.ip_network(text))


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Common:
    """The options of every tool. One that is left out stays as the function or the kind has it."""

    description: str | None = None
    effect: Effect | None = None
    timeout: Duration | None = None
    tags: Texts | None = None
    approval: bool | str | None = None
    approval_expires: Duration | None = None
    key: str | None = None
    repeat: Flag | None = None
    untrusted: Flag | None = None
    output: Shape | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Kind(Common):
    use: str | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Function(Common):
    """A Python function."""

    run: Code
    input: Shape | None = None
    undo: Code | None = None
    reconcile: Code | None = None
    scope: str | None = None
    sandbox: DeclaredSandbox = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class RunCode(Kind):
    """`run_python` or `run_shell`."""

    sandbox: Sandbox = field(default_factory=Sandbox)

    @model_validator(mode="after")
    def _no_network(self) -> RunCode:
        if self.sandbox.hosts:
            raise ValueError("a model's code gets no network; `hosts` is for a tool of your own")
        return self


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Sql(Kind):
    """One SELECT over the granted tables."""

    max_rows: Positive = 1000
    time: Duration = 10.0
    memory: Size = 1_000_000_000


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Query(Kind):
    """One statement for SQLite or PostgreSQL, with a `:name` for each value."""

    database: str
    sql: str
    input: Shape | None = None
    max_rows: Positive = 1000


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class WriteFile(Kind):
    folder: str = "."


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class FetchUrl(Kind):
    hosts: Annotated[Hosts, Field(min_length=1)]
    networks: Annotated[Sequence[Annotated[str, AfterValidator(_network)]], Listed] = ()
    max_size: Size = 5_000_000
    proxy: str | None = None


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class WebSearch(Kind):
    """A search service that answers in JSON. The defaults suit SearXNG."""

    url: str
    method: Literal["GET", "POST"] = "GET"
    query: str = "q"
    params: Mapping[str, Setting] = field(default_factory=lambda: {"format": "json"})
    headers: Mapping[str, Setting] = field(default_factory=dict)
    results: str = "results"


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class SendEmail(Kind):
    host: str
    sender: str
    recipients: Annotated[Texts, Field(min_length=1)]
    port: Setting | None = None
    security: Literal["starttls", "tls", "none"] = "starttls"
    user: str | None = None
    password: Setting | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True, config=DECLARED)
class Mcp(Kind):
    """An MCP server. The common options hold for all its tools, and `tools` sets them for one."""

    command: str | None = None
    args: Sequence[Setting] = ()
    env: Mapping[str, Setting] = field(default_factory=dict)
    url: str | None = None
    headers: Mapping[str, Setting] = field(default_factory=dict)
    start_timeout: Duration = 60.0
    trust_hints: Flag = False
    tools: Mapping[str, Common] = field(default_factory=dict)

    @model_validator(mode="after")
    def _one_transport(self) -> Mcp:
        if (self.command is None) == (self.url is None):
            raise ValueError("an MCP server has either a `command` or a `url`")
        return self


KINDS: dict[str, type[Kind]] = {
    "run_python": RunCode,
    "run_shell": RunCode,
    "sql": Sql,
    "query": Query,
    "write_file": WriteFile,
    "fetch_url": FetchUrl,
    "web_search": WebSearch,
    "send_email": SendEmail,
    "mcp": Mcp,
}
DeclaredTool = str | Function | RunCode | Sql | Query | WriteFile | FetchUrl | WebSearch | SendEmail | Mcp


def kind_of(name: str, entry: Any) -> tuple[type[Common], dict[str, Any]]:
    """The class of an entry, and the entry spelled out. One that is named after a kind is of that kind."""
    entry = {"run": entry} if isinstance(entry, str) else {} if entry is None else entry
    if not isinstance(entry, dict):
        raise ValueError("should be module:name, or a mapping with `run` or `use`")
    if "run" in entry:
        return Function, entry
    if (use := str(entry.get("use", name))) not in KINDS:
        missing = "" if "use" in entry else "needs `run: module:name`, or `use` and a kind of tool: "
        raise ValueError(missing + unknown("kind", use, KINDS))
    return KINDS[use], entry | {"use": use}
