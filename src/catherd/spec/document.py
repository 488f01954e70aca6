"""A YAML 1.2 file as plain data, with the line of each entry."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from catherd.spec.errors import Fault, UsageError, Where
from catherd.spec.text import read_text
from catherd.spec.values import MAX_DEPTH

MAX_BYTES = 5_000_000
MAX_NODES = 500_000
_TAG = "tag:yaml.org,2002:"


@dataclass
class Documents:
    """The files of one team, read into one tree of places."""

    folder: Path
    places: dict[Where, tuple[str, int]] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    unreadable: bool = False
    _nodes: int = 0

    def read(self, path: Path, where: Where = ()) -> Any:
        from ruamel.yaml import YAML
        from ruamel.yaml.error import YAMLError

        self._file = path.relative_to(self.folder).as_posix()
        self._yaml = YAML(typ="safe", pure=True)
        self.places[where] = self._file, 1
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UsageError(f"a team file can hold {MAX_BYTES:,} bytes at most")
            root = self._yaml.compose(text := read_text(path))
            return self._value(root, where) if root else None
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = " ".join(str(getattr(error, "problem", None) or error).split())
            line = mark.line + 1 if mark else 1
            near = "".join(text.splitlines()[max(0, line - 2) : line])
            fault = Fault((), f"not valid YAML: {problem}{_hint(problem, near)}", self._file, line)
        except (UsageError, OSError) as error:
            fault = Fault((), str(error), self._file)
        except RecursionError:
            fault = Fault((), f"nested more than {MAX_DEPTH} levels deep", self._file)
        self.faults.append(fault)
        self.unreadable = True
        return None

    def locate(self, fault: Fault) -> Fault:
        """Give a fault the line of its entry, or of the nearest one around it."""
        if fault.file:
            return fault
        around = (fault.where[:length] for length in range(len(fault.where), -1, -1))
        file, line = next(self.places[at] for at in around if at in self.places)
        return replace(fault, file=file, line=line)

    def _value(self, node: Any, where: Where) -> Any:
        self._nodes += 1
        if len(where) > MAX_DEPTH:
            raise RecursionError
        if self._nodes > MAX_NODES:
            raise UsageError(f"the team's files expand to more than {MAX_NODES:,} values")
        if node.id == "mapping":
            return self._mapping(node, where)
        if node.id == "sequence":
            for index, item in enumerate(node.value):
                self.places[(*where, index)] = self._file, item.start_mark.line + 1
            return [self._value(item, (*where, index)) for index, item in enumerate(node.value)]
        # JSON has no dates, so they stay text.
        if node.tag in (_TAG + "str", _TAG + "timestamp", _TAG + "value"):
            return node.value
        if node.tag not in (_TAG + "int", _TAG + "float", _TAG + "bool", _TAG + "null"):
            self._fault(node, where, f"YAML reads '{node.tag}' as a tag; put the whole value in quotes")
            return node.value
        try:
            return self._yaml.constructor.construct_object(node)
        except ValueError, KeyError, IndexError:
            self._fault(node, where, f"'{node.value[:40]}' is not of the type that its tag says")
            return node.value

    def _mapping(self, node: Any, where: Where) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                for base in reversed(value.value) if value.id == "sequence" else [value]:
                    merged |= self._mapping(base, where) if base.id == "mapping" else {}
            elif key.id != "scalar":
                self._fault(
                    key, where, "a key must be text; a template is written ${{ … }}, in quotes inside { } or [ ]"
                )
            elif key.value.startswith("\xa0"):
                self._fault(key, where, "this line is indented with non-breaking spaces; type them again")
            elif key.value in own:
                first = self.places[(*where, key.value)][1]
                self._fault(key, (*where, key.value), f"appears twice; it was first given on line {first}")
            else:
                self.places[(*where, key.value)] = self._file, key.start_mark.line + 1
                own[key.value] = self._value(value, (*where, key.value))
        return merged | own

    def _fault(self, node: Any, where: Where, message: str) -> None:
        self.faults.append(Fault(where, message, self._file, node.start_mark.line + 1))


def _hint(problem: str, near: str) -> str:
    if "\xa0" in near:
        return "; this line or the one above has non-breaking spaces, so type them again"
    if "“" in near and "but got" in problem:
        return "; curly quotes are not quotes, so write straight ones"
    if "expected <block end>" in problem:
        return "; check the indentation of this line and the one above, and what follows a closing quote"
    if "but got '['" in problem:
        return "; inside { } or [ ], put text that holds `[` in quotes"
    if "\\t" in problem:
        return "; indent with spaces, not tabs"
    if "mapping values" in problem:
        return "; put text that holds `: ` in quotes, or check the indentation"
    return "; inside { } or [ ], put a ${{ … }} in quotes" if "but got '{'" in problem else ""
