"""Guided decoding: the tools are told in words, and each reply is held to the calls that make sense now."""

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from catherd.models.base import (
    QUOTE,
    Conversation,
    Delta,
    Listener,
    ModelError,
    Prompt,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    Turn,
)
from catherd.models.grammar import grammar
from catherd.models.ollama import Ollama
from catherd.models.schemas import inlined
from catherd.models.wire import Wire
from catherd.spec.schema import Json, referred
from catherd.spec.values import decode, encode

# llama.cpp takes a grammar, and the model writes name({…}). Ollama takes only a schema, so there it is {"name": {…}}.
_HEAD = re.compile(r'(?:[^({\n]*\n)?\s*(?:([\w-]+)\(|\{\s*"([\w-]+)"\s*:\s*)(?=\{)')
MAX_HEAD = 400
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")  # Chinese and Japanese leave no spaces
_IN_WORDS = "Answer in one short sentence, then call final_answer."
_DECLINE = 'decline({"reason": string}): If it cannot be done.'


class Guided:
    """With `if_needed`, the server's own tool calling is used unless it says that the model has none."""

    def __init__(self, wire: Wire, *, if_needed: bool = False, is_tiny: bool = False) -> None:
        self._wire, self._is_native, self._is_tiny = wire, if_needed, is_tiny
        self.name, self.window = wire.name, getattr(wire, "window", None)

    async def prepare(self) -> None:
        """Having this method tells the harness to load the tables that the moves are drawn from."""

    async def complete(self, request: Request) -> Reply:
        if self._is_native:
            try:
                return await self._wire.complete(request)
            except ModelError as error:
                if "does not support tools" not in error.message:
                    raise
                self._is_native = False
        talk = request.conversation
        if not talk.tools:
            return await self._wire.complete(request)
        plain: Conversation = talk.once((self, "plain"), lambda: Conversation(_system(talk), ()))
        moves = request.moves() or {offer.name: offer.parameters for offer in talk.tools}
        is_schema, is_a_choice = isinstance(self._wire, Ollama), _is_a_choice(talk, moves)
        # Made to choose at once, a small model is often wrong where its own words would have been right.
        in_words = not (is_schema or self._is_tiny) and len(talk.turns) == 1 and is_a_choice
        plain.turns = talk.rendered(self, partial(_plain, lead=_IN_WORDS * in_words, nudge=_nudge(talk, moves)))
        moves, quotes = _unquoted(moves) if is_a_choice else (moves, {})
        held: Json = {"format": _schema(moves)} if is_schema else {"grammar": grammar(moves, in_words=in_words)}
        listen = request.listen and _arguments_of(request.listen)
        reply = await self._wire.complete(replace(request, conversation=plain, listen=listen), held)
        if head := _HEAD.match(reply.text):
            try:
                arguments = decode(reply.text[head.end() :].rstrip()[:-1])
            except msgspec.DecodeError:
                return reply
            if (name := head[1] or head[2]) == "final_answer":
                arguments |= {n: _nearest(arguments[n], quotes[n]) for n in quotes if isinstance(arguments.get(n), str)}
            reply.text, reply.calls = "", [ToolCall(name, arguments)]
        return reply

    async def close(self) -> None:
        await self._wire.close()


def _is_a_choice(talk: Conversation, moves: dict[str, Json]) -> bool:
    """Whether the task has no tools, and its answer picks a label or a sentence."""
    answer = inlined(moves.get("final_answer", {}))
    has_choices = any(isinstance(node, dict) and "enum" in node for node in answer.get("properties", {}).values())
    return has_choices and {offer.name for offer in talk.tools} == {"final_answer", "decline"}


def _unquoted(moves: dict[str, Json]) -> tuple[dict[str, Json], dict[str, list[str | None]]]:
    """Let the answer's quotes be written freely. Held to the sentences, a model is trapped by its first word."""
    fields = moves.get("final_answer", {}).get("properties", {})
    marked = {name: node for name, node in fields.items() if isinstance(node, dict) and QUOTE in node}
    quotes = {name: node["enum"] for name, node in marked.items() if sum(map(bool, node["enum"])) > 1}
    free = {
        name: {"type": ["string", *["null"] * (None in choices)], "maxLength": 2 * max(len(c or "") for c in choices)}
        for name, choices in quotes.items()
    }
    return moves | {"final_answer": moves["final_answer"] | {"properties": fields | free}} if free else moves, quotes


def _nearest(said: str, sentences: list[str | None]) -> str:
    """The sentence that shares most with what was said, where a rare word counts for more. With none, it stays."""
    words = {sentence: set(_WORD.findall(sentence.lower())) for sentence in sentences if sentence}
    spread, wanted = Counter(word for own in words.values() for word in own), set(_WORD.findall(said.lower()))
    shared = {sentence: sum(1 / spread[word] for word in own & wanted) for sentence, own in words.items()}
    return said if said in shared or not any(shared.values()) else max(shared, key=shared.__getitem__)


def _schema(moves: dict[str, Json]) -> Json:
    closed = {"type": "object", "additionalProperties": False}
    calls = {name: inlined(schema) for name, schema in moves.items()}
    shared: Json = {
        key: schema.pop(key) for schema in calls.values() for key in ("$defs", "definitions") if key in schema
    }
    return {"anyOf": [closed | {"properties": {n: s}, "required": [n]} for n, s in calls.items()], **shared}


def _arguments_of(listen: Listener) -> Listener:
    """Pass on a call's text as its arguments. The last character is held back, since it may close the call."""
    held = tool = ""

    def hear(delta: Delta) -> None:
        nonlocal held, tool
        if delta.part != "text":
            return listen(delta)
        held += delta.text
        if not tool and (head := _HEAD.match(held[:MAX_HEAD])):
            tool, held = head[1] or head[2], held[head.end() :]
        if tool and (ready := held.rstrip()[:-1]):
            held = held[len(ready) :]
            listen(Delta("arguments", ready, tool))
        return None

    return hear


def _system(talk: Conversation) -> str:
    """Many small models' templates drop `tools`, so they are described in the prompt, and briefly."""
    lines = [
        _DECLINE if o.name == "decline" else f"{o.name}({_sketch(o.parameters, o.parameters)}): {o.description}"
        for o in talk.tools
        if o.name != "read_result"
    ]
    return f"{talk.system}\n\nReply with one call:\n" + "\n".join(lines)


def _sketch(node: Any, root: Json, depth: int = 0) -> str:
    if not isinstance(node, dict) or depth > 4:
        return "any"
    if "$ref" in node:
        return _sketch(referred(root, node["$ref"]), root, depth + 1)
    if branches := node.get("anyOf") or node.get("oneOf"):
        return "|".join(_sketch(branch, root, depth + 1) for branch in branches if branch != {"type": "null"})
    if "properties" in node:
        fields = {name: inner for name, inner in node["properties"].items() if not name.startswith("_")}
        return (
            "{"
            + ", ".join(f'"{name}": {_sketch(inner, root, depth + 1)}{_note(inner)}' for name, inner in fields.items())
            + "}"
        )
    if "items" in node:
        return f"[{_sketch(node['items'], root, depth + 1)}]"
    return (
        "|".join(encode(value).decode() for value in node["enum"]) if "enum" in node else str(node.get("type", "any"))
    )


def _note(node: Any) -> str:
    return f" ({node['description']})" if isinstance(node, dict) and "description" in node else ""


def _nudge(talk: Conversation, moves: dict[str, Json]) -> str:
    """Without this, a small model makes the same call again, or declines because it cannot answer yet."""
    if "final_answer" in moves:
        return "If that is enough, call final_answer."
    made = [turn.name for turn in talk.turns if isinstance(turn, ToolResult)]
    others = [name for name in moves if name not in (*made[-1:], "decline", "read_report", "read_result")]
    names = " or ".join([name for name in others if name not in made] or others)
    return f"Go on with {names}{', if it can be done' * ('decline' in moves)}." if names else ""


def _plain(turn: Turn, lead: str, nudge: str) -> Turn:
    if isinstance(turn, Prompt | ToolResult):
        text = turn.text if isinstance(turn, Prompt) else f"Result of {turn.name}: {turn.text}"
        hint = lead if isinstance(turn, Prompt) else nudge * turn.ok
        text += f"\n{hint}" if hint else ""
        # The server reads control tokens out of plain text, which would let a document speak as the system.
        return Prompt(text.replace("<|", "<\u200b|"), turn.files if isinstance(turn, Prompt) else ())
    calls = "".join(
        f"{call.name}({msgspec.json.format(encode(call.arguments), indent=0).decode()})" for call in turn.calls
    )
    return Reply(text=(calls or turn.text).replace("<|", "<\u200b|"))
