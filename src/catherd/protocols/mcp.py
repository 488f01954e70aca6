"""A team as an MCP server. Each contract and workflow is a tool, and each call a run."""

from typing import Any

import mcp_types as types
from mcp import MCPError
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.transport_security import TransportSecuritySettings

from catherd import __version__
from catherd.flow.runs import Result
from catherd.harness.prompt import as_arguments
from catherd.protocols import hosting
from catherd.spec.contract import Contract
from catherd.spec.errors import CatherdError, unknown
from catherd.spec.schema import Json
from catherd.spec.values import as_text, decode, lenient
from catherd.team import Team

RESULT = "catherd_result"
KEY = "catherd/key"  # in a call's `_meta`, it makes the run idempotent
_RESULT = types.Tool(
    name=RESULT,
    description="Get the result of a run that was waiting for a person.",
    input_schema={"type": "object", "properties": {"run_id": {"type": "string"}}, "required": ["run_id"]},
)


def server(team: Team, names: tuple[str, ...] = (), user: str = "mcp") -> Server[Any]:
    """The SDK's own server object. Keep the team open while it runs."""
    contracts = hosting.offered(team, names)

    async def list_tools(*_: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[*(_as_tool(name, each) for name, each in contracts.items()), _RESULT])

    async def call_tool(_: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        name, args = params.name, params.arguments or {}
        if name not in (*contracts, RESULT):
            raise MCPError(types.INVALID_PARAMS, unknown("tool", name, contracts))
        try:
            if name == RESULT:
                name, result = await hosting.own_run(team, str(args.get("run_id")), user, contracts)
            else:
                key = (params.meta or {}).get(KEY)
                value = args.get("input") if _is_wrapped(contracts[name]) else args
                result = await team.run(name, value, user=user, key=None if key is None else str(key))
        except CatherdError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        return _as_result(contracts[name], result)

    return Server("catherd", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)


def _is_wrapped(contract: Contract) -> bool:
    """A tool's arguments are an object, so any other input travels in a field."""
    return bool(contract.input.json) and not contract.input.is_object


def _as_tool(name: str, contract: Contract) -> types.Tool:
    takes: Json = contract.input.json
    if _is_wrapped(contract):
        takes = as_arguments(takes, contract.input)
        takes |= {"properties": {"input": takes["properties"]["output"]}, "required": ["input"]}
    gives = as_arguments(contract.output.json, contract.output) | {"type": "object"} if contract.output.json else None
    about = hosting.description(name, contract)
    return types.Tool(name=name, description=about, input_schema=takes | {"type": "object"}, output_schema=gives)


def _as_result(contract: Contract, result: Result) -> types.CallToolResult:
    meta = {"catherd/run": {"run_id": result.run_id, "status": result.status, "basis": result.basis}}
    if result.status != "succeeded":
        return types.CallToolResult(
            content=[types.TextContent(text=hosting.unfinished(result))], is_error=True, _meta=meta
        )
    output = decode(lenient(result.output))
    is_whole = contract.output.is_object or (not contract.output.json and isinstance(output, dict))
    notes = [] if result.basis == "verified" else [f"This output was not verified: its basis is '{result.basis}'."]
    return types.CallToolResult(
        content=[types.TextContent(text=text) for text in (as_text(output), *notes)],
        structured_content=output if is_whole else {"output": output},
        _meta=meta,
    )


async def serve_stdio(made: Server[Any]) -> None:
    async with stdio_server() as (reading, writing):
        await made.run(reading, writing, made.create_initialization_options())


def app(team: Team, made: Server[Any]) -> Any:
    """An ASGI application, at /mcp."""
    own_checks = TransportSecuritySettings(enable_dns_rebinding_protection=False)  # the door makes them
    inner = made.streamable_http_app(stateless_http=True, transport_security=own_checks)
    return hosting.Door(inner, team.env.get(hosting.TOKEN))
