"""A remote agent is an HTTP endpoint that takes a task and returns a report. To the harness it is a Python agent."""

from typing import Any

import msgspec

from catherd.harness.a2a import ask_a2a
from catherd.harness.envelope import hops, sealed
from catherd.harness.gate import Gate
from catherd.harness.loop import declined
from catherd.harness.messages import Message
from catherd.harness.verify import Answer
from catherd.spec.errors import Failure, NotDone, UsageError
from catherd.spec.limits import SIZE
from catherd.spec.settings import connect
from catherd.spec.values import brief, encode


class RemoteError(msgspec.Struct):
    code: str = "agent_error"
    message: str = ""


class RemoteReport(msgspec.Struct, omit_defaults=True):
    output: Any = None
    summary: str | None = None
    confidence: float | None = None
    error: RemoteError | None = None


async def ask_remote(gate: Gate, idempotency_key: str) -> Answer | Failure:
    """Raises NotDone where the task cannot have been started. Any other error leaves it in doubt."""
    import aiohttp

    task, agent, contract = gate.task, gate.agent, gate.contract
    try:
        url, token = connect([agent.url, agent.token], task.run.env)
    except UsageError as error:
        raise NotDone(str(error)) from None
    if agent.protocol == "a2a":
        return await ask_a2a(gate, url, token, idempotency_key)
    message = Message(
        id=idempotency_key, kind="task", contract=contract.name, version=contract.version, payload=task.message.input
    )
    message.receiver, message.reply_to, message.hops = agent.name, task.id, hops(task.message.ancestry)
    headers = {
        "content-type": "application/json",
        "idempotency-key": idempotency_key,
        "traceparent": sealed(task, message).trace or "",
    }
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    limit, body = 2 * (contract.limits.size or SIZE), bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(connect=10), trust_env=True) as session,
            session.post(url, data=encode(message), headers=headers, allow_redirects=False) as response,
        ):
            while len(body) <= limit and (chunk := await response.content.readany()):
                body += chunk
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.InvalidURL) as error:
        raise NotDone(f"cannot reach the agent '{agent.name}' ({type(error).__name__})") from None
    if response.status != 200:
        said = f"HTTP {response.status} from the agent '{agent.name}': {brief(body[:500].decode(errors='replace'))}"
        raise (NotDone if response.status < 500 else RuntimeError)(said.replace(token, "[secret]") if token else said)
    try:
        report = msgspec.json.decode(body, type=RemoteReport)
    except (msgspec.DecodeError, RecursionError) as error:
        return Failure("invalid_output", f"the agent '{agent.name}' sent no readable report: {error}")
    if report.error and report.error.code == "not_done":
        raise NotDone(brief(report.error.message, 1000))
    if report.error:
        return declined(report.error.message, None)
    return Answer(report.output, report.summary, report.confidence)
