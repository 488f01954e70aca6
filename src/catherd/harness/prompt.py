"""Everything that a model is told, and how its replies are read."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from catherd.harness.briefing import briefing, is_chat
from catherd.harness.gate import Gate, unwrapped
from catherd.harness.grounding import Grounding
from catherd.harness.messages import Briefing, Call
from catherd.harness.verify import Answer
from catherd.models.base import Conversation, Offer, Prompt, Reply, ToolCall, Turn
from catherd.models.wire import arguments
from catherd.spec.contract import Ground
from catherd.spec.errors import Failure, UsageError
from catherd.spec.expression import ExpressionError, fill
from catherd.spec.schema import Json, Schema
from catherd.spec.threads import in_thread
from catherd.spec.values import as_text, decode

ANSWER, DECLINE, READ_ON = "final_answer", "decline", "read_result"
EXCERPT = 16_000
MAX_LISTED = 12
MAX_PRELOAD = 400_000
_TEXT, _WHOLE = {"type": "string"}, {"type": "integer", "minimum": 0}
_EXTRAS: Json = {"_summary": _TEXT, "_confidence": {"type": "number", "minimum": 0, "maximum": 1}}
_DECLINE = Offer(
    DECLINE,
    "Give up, if the task cannot be done or information is missing.",
    {
        "type": "object",
        "properties": {"reason": _TEXT, "missing": {"type": "array", "items": _TEXT}},
        "required": ["reason"],
    },
)
_READ_ON = Offer(
    READ_ON,
    "Read on in a result that was cut short.",
    {"type": "object", "properties": {"id": _TEXT, "offset": _WHOLE}, "required": ["id", "offset"]},
)
_THINKING = re.compile(r"\A.*?</think>", re.DOTALL)
_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL)
_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)


async def opening(gate: Gate, attempt: str) -> Conversation:
    """The start of a conversation. It is journaled, so it stays the same whatever becomes of the sources."""
    task, contract, key = gate.task, gate.contract, f"{attempt}.prompt"
    told = await briefing(gate, attempt)
    if (texts := task.mailbox.get(key, dict[str, str])) is None:
        try:
            texts = await task.attend(in_thread(lambda: _texts(gate, told))) if gate.sources else _texts(gate, told)
        except ExpressionError as error:
            raise Failure("bad_expression", str(error)) from None
        except UsageError as error:
            raise Failure("bad_source", str(error)) from None
        task.mailbox.write(key, "prompt", texts)
    turns: list[Turn] = [turn for said, replied in told.chat for turn in (Prompt(said), Reply(text=replied))]
    if told.notes:
        turns[:0] = Prompt("What have we said so far?"), Reply(text=told.notes)
    rules = tuple(contract.grounding.items())
    tools = [_offer(name, tool.description, tool.arguments, rules) for name, tool in gate.tools.items()]
    tools += [_answer(contract.output, rules), _DECLINE, *[_READ_ON] * bool(tools)]
    return Conversation(texts["system"], tools, [*turns, Prompt(texts["task"])])


@lru_cache(maxsize=4096)
def _offer(name: str, description: str, arguments: Schema, rules: tuple[tuple[str, Ground], ...]) -> Offer:
    return Offer(name, description, Grounding(name, dict(rules)).asked(arguments.json))


@lru_cache(maxsize=4096)
def _answer(output: Schema, rules: tuple[tuple[str, Ground], ...]) -> Offer:
    schema = as_arguments(Grounding("output", dict(rules)).asked(output.json), output)
    return Offer(
        ANSWER, "Give the result of the task.", schema | {"properties": schema.get("properties", {}) | _EXTRAS}
    )


def _texts(gate: Gate, told: Briefing) -> dict[str, str]:
    contract, given = gate.contract, gate.task.message.input
    system = [as_text(fill(gate.agent.instructions, {"input": given})).strip()]
    for name, files in gate.sources.items():
        system.append(_preloaded(name, files) if name in gate.agent.preload else _described(name, files))
    system += [f"Example. Input: {as_text(e.input)} Right answer: {as_text(e.output)}" for e in contract.examples]
    system += [f"When you are done, call {ANSWER}.", *told.known]
    task = [as_text(fill(contract.objective, {"input": given})).strip()]
    task.append(f"Input: {as_text(given)}" if given not in ({}, None) and not is_chat(gate.task) else "")
    if any(rule.quote for rule in contract.grounding.values()):
        task.reverse()  # a question about a text is answered better if it comes after the text
    task.append(f"First call: {', '.join(contract.must_call)}." if contract.must_call else "")
    texts = {"system": system, "task": task}
    return {name: "\n".join(filter(None, lines)) for name, lines in texts.items()} | {"tools": ", ".join(gate.tools)}


def _preloaded(name: str, files: Any) -> str:
    if sum(path.stat().st_size for path in files.paths.values()) > MAX_PRELOAD:
        raise UsageError(
            f"source '{name}' is over {MAX_PRELOAD:,} bytes, too large to preload; let the agent search it"
        )
    return "\n".join(f"Reference, from {path}:\n{files.text(path).strip()}" for path in files.paths)


def _described(name: str, files: Any) -> str:
    paths = list(files.paths)
    listed = ", ".join(paths) if len(paths) <= MAX_LISTED else f"{len(paths)} files, such as {paths[0]}"
    if table := files.table_or_none:
        return f"Source {name} ({listed}) is a table with the columns {', '.join(table.columns[:100])}."
    return f"Source {name} holds {listed}."


def as_arguments(schema: Json, output: Schema) -> Json:
    """Arguments are always an object, so any other output travels in a field."""
    if output.is_object:
        return schema
    shared: Json = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    inner = {key: value for key, value in schema.items() if key not in shared}
    return {"type": "object", "properties": {"output": inner}, "required": ["output"], **shared}


def answer_in_call(call: ToolCall, output: Schema) -> Answer:
    if not isinstance(call.arguments, dict):
        return Answer(call.arguments)
    args = unwrapped(dict(call.arguments), as_arguments(output.json, output))
    own = output.json.get("properties", {})
    summary, confidence = (None if name in own else args.pop(name, None) for name in _EXTRAS)
    return Answer(args if output.is_object else args.get("output", args), summary, confidence)


def answer_in_text(text: str, output: Schema) -> Answer | None:
    """A plain reply is an answer if it is JSON, once thinking and wrapping are set aside, or if text is wanted."""
    text = _THINKING.sub("", text).strip()
    if output.json.get("type") == "string":
        return Answer(text) if text else None
    spans = [text[text.find(a) : text.rfind(b) + 1] for a, b in ("{}", "[]") if a in text]
    # JSON inside prose may be an example or an excuse, and a schema that takes any object cannot tell.
    is_loose = not output.json.keys() & {"properties", "required", "items"}
    fenced = _FENCED.findall(text)[-1:]
    for candidate in (text, *fenced, *(() if is_loose else spans)):
        try:
            return Answer(decode(candidate))
        except msgspec.DecodeError, RecursionError:
            continue
    return None


def tidied(reply: Reply, used: set[str], prefix: str) -> Reply:
    """Recover calls that a server left in the text, and give each call an id of its own."""
    if not reply.calls and "<tool_call>" in reply.text:
        found = [arguments(body) for body in _TAGGED.findall(_THINKING.sub("", reply.text))]
        reply.calls = [
            ToolCall(str(each.get("name")), arguments(each.get("arguments")))
            if isinstance(each, dict)
            else ToolCall("unreadable", each)
            for each in found
        ]
        reply.text = _TAGGED.sub("", reply.text).strip()
    for at, call in enumerate(reply.calls):
        if not call.id.strip() or call.id in used:
            call.id = f"call_{prefix.replace('.', '_')}_{at}"
        used.add(call.id)
    return reply


def result_text(key: str, call: Call, width: int, offset: int = 0) -> str:
    if not call.ok:
        return f"{'Refused' if call.refused else 'Failed'}: {call.error}"
    text = as_text(call.result)
    if offset or len(text) > width:
        end = min(offset + width, len(text))
        more = f' Call {READ_ON} with id "{key}" and offset {end} to read on.' if end < len(text) else ""
        text = f"{text[offset:end]}\n[Characters {offset} to {end} of {len(text)}.{more}]"
    if call.again:
        return f"Already done with {as_text(call.args)}, so it was not run again. The result was: {text}"
    return f"A person changed the arguments to {as_text(call.args)}. The result: {text}" if call.edited else text
