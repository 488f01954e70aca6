"""A remote agent that speaks A2A. To the harness it is a Python agent, whose output is untrusted."""

from importlib.util import find_spec

from catherd.harness.gate import Gate
from catherd.harness.verify import Answer
from catherd.spec.errors import Failure, NotDone
from catherd.spec.expression import ExpressionError, fill
from catherd.spec.values import as_text


async def ask_a2a(gate: Gate, url: str, token: str | None, idempotency_key: str) -> Answer | Failure:
    if not find_spec("a2a"):
        raise NotDone(f"the agent '{gate.agent.name}' needs catherd's extra `a2a`")
    from catherd.tools import a2a

    contract, given = gate.contract, gate.task.message.input
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        objective = as_text(fill(contract.objective, {"input": given}))
    except ExpressionError as error:
        raise NotDone(str(error)) from None
    gate.task.taint([f"agent {gate.agent.name}"])
    try:
        return Answer(await a2a.ask(url, headers, contract.name, objective, given, contract.output, idempotency_key))
    except a2a.Ended as ended:
        return Failure(ended.code, str(ended))
