"""Passes on a reply while it is being written: as text to whoever listens, and as items to a waiting step."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from catherd.harness.gate import Gate
from catherd.harness.messages import Value
from catherd.harness.prompt import ANSWER
from catherd.models.base import Delta
from catherd.spec.limits import SIZE
from catherd.spec.paths import field_schema
from catherd.spec.schema import Schema
from catherd.spec.values import decode, digest, encode, plain


class Piece(msgspec.Struct):
    """What is published for a run."""

    task: str
    call: str  # the key of the model call's `ask` record
    delta: Delta


class Item(Value):
    """A message to the parent: one item of a list in an answer that is not yet verified."""

    child: str
    path: list[str]
    index: int
    value: Any
    tainted: list[str] = []


class ListReader:
    """Takes JSON text, cut anywhere, and gives each item of the list at `path` once it is whole."""

    def __init__(self, path: Sequence[str]) -> None:
        self._wanted = [*path, None]
        self._at: list[str | None] = []  # for each open object its current key, and None for each open list
        self._kept: list[str] = []  # the text since the last key or item began
        self._in_string = self._escaped = False
        self._count = 0

    def feed(self, text: str) -> Iterator[tuple[int, Any]]:
        at, depth = self._at, len(self._wanted)
        for char in text:
            if self._in_string:
                self._in_string = self._escaped or char != '"'
                self._escaped = not self._escaped and char == "\\"
            elif char == '"':
                self._in_string = bool(at)
            elif char in "{[}],:":
                if len(at) > depth or (len(at) == depth and char in "{["):
                    self._kept.append(char)
                    self._move(char)
                    if at == self._wanted and char in "}]":  # no need to wait for the comma
                        yield from self._item()
                    continue
                if at == self._wanted:
                    yield from self._item()
                elif char == ":" and at:
                    at[-1] = str(self._value())
                self._kept.clear()
                self._move(char)
                continue
            self._kept.append(char)

    def _move(self, char: str) -> None:
        if char in "{[":
            self._at.append("" if char == "{" else None)
        elif char in "}]" and self._at:
            self._at.pop()

    def _item(self) -> Iterator[tuple[int, Any]]:
        if (value := self._value()) is not msgspec.UNSET:
            yield self._count, value
            self._count += 1

    def _value(self) -> Any:
        text, self._kept = "".join(self._kept), []
        try:
            return decode(text)
        except msgspec.DecodeError, RecursionError:
            return msgspec.UNSET


class Listener:
    def __init__(self, gate: Gate, call: str, is_heard: bool) -> None:
        self._gate, self._task, self._call, self._is_heard = gate, gate.task, call, is_heard
        self._readers: dict[str, list[tuple[list[str], ListReader]]] = {}

    def __call__(self, delta: Delta) -> None:
        task = self._task
        if self._is_heard:
            task.run.models.shared.live.publish(task.run.id, encode(Piece(task.id, self._call, delta)))
        if delta.part == "restart":
            self._readers.clear()
        elif task.message.lists and (delta.part == "text" or delta.tool == ANSWER):
            if delta.part not in self._readers:
                field = ["output"] if delta.tool and not self._gate.contract.output.is_object else []
                self._readers[delta.part] = [(path, ListReader([*field, *path])) for path in task.message.lists]
            for path, reader in self._readers[delta.part]:
                for index, value in reader.feed(delta.text):
                    with suppress(ValueError):  # the whole answer is judged later, and says what is wrong
                        self._send(path, index, plain(value, SIZE))

    def _send(self, path: list[str], index: int, value: Any) -> None:
        mailbox, (parent, _, name) = self._task.mailbox, self._task.id.rpartition("/")
        key = f"item:{name}:{digest(path, index, value)}"  # a repair that keeps an item does not send it again
        if key not in mailbox.records and not _item_schema(self._gate.contract.output, *path).problems(value, "item"):
            item = Item(child=name, path=path, index=index, value=value, tainted=sorted(self._task.tainted))
            mailbox.write(key, "item_sent", None, lambda post: post.send(parent, key, "item", item))
            mailbox.bus.spawn(mailbox.flush())


@lru_cache(maxsize=256)
def _item_schema(output: Schema, *path: str) -> Schema:
    shared = {key: output.json[key] for key in ("$defs", "definitions") if key in output.json}
    try:
        return Schema({**field_schema(output.json, [*path, "[]"]), **shared})
    except ValueError:  # it says nothing of the items
        return Schema({})
