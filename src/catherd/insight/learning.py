"""Learning from corrections: examples for prompts and cases for evaluations, as changes to the team's files."""

import difflib
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from catherd.flow.corrections import Correction
from catherd.spec.agent import Agent
from catherd.spec.contract import Contract
from catherd.spec.errors import UsageError
from catherd.spec.load import team_file
from catherd.spec.text import read_text
from catherd.spec.values import digest, encode

if TYPE_CHECKING:
    from catherd.team import Team

EXAMPLES = 3
LONGEST = 2000  # an example is paid for in every prompt


@dataclass(frozen=True)
class Change:
    path: Path
    before: str
    after: str

    def diff(self, folder: Path) -> str:
        name = self.path.relative_to(folder).as_posix()
        lines = self.before.split("\n"), self.after.split("\n")
        return "\n".join(difflib.unified_diff(*lines, f"a/{name}", f"b/{name}", lineterm=""))

    def apply(self) -> None:
        if _read(self.path) != self.before:
            raise UsageError(f"{self.path.name} has changed since this was proposed; run `catherd learn` again")
        self.path.parent.mkdir(exist_ok=True)
        is_windows = self.path.exists() and b"\r\n" in self.path.read_bytes()
        self.path.write_text(self.after, encoding="utf-8", newline="\r\n" if is_windows else "\n")


async def learn(team: Team, contract: str | None = None, most: int = EXAMPLES) -> list[Change]:
    """Propose a case for each correction, and the most useful ones as examples. Nothing is written."""
    by_contract: dict[str, dict[str, Correction]] = defaultdict(dict)
    if contract is not None:
        team.definition.resolve(contract)
    for each in await team.corrections(contract):
        by_contract[each.contract][digest(each.input)] = each  # the last word on an input stands
    texts: dict[Path, str] = {}
    for name in sorted(by_contract.keys() & team.definition.runnable.keys()):
        declared, handler = team.definition.runnable[name]
        valid = [each for each in by_contract[name].values() if _fits(declared, each)]
        path = team.folder / "cases" / f"{name}.jsonl"
        texts[path] = _with_cases(path, valid)
        if most and isinstance(handler, Agent) and not handler.body and (chosen := most_useful(declared, valid, most)):
            own = [path for path in (team.folder / "contracts").glob(f"{name}.y*ml") if path.stem == name]
            path = own[0] if own else team_file(team.folder)
            where = () if own else ("contracts", name)
            texts[path] = with_examples(texts.get(path) or _read(path), where, chosen)
    return [Change(path, _read(path), text) for path, text in texts.items() if text != _read(path)]


def most_useful(contract: Contract, corrections: Sequence[Correction], most: int) -> list[dict[str, Any]]:
    """The contract's examples with new ones, or none if there is no news. Each new one is the shortest case of a kind
    of mistake that no example shows yet, and the commonest kinds come first."""
    examples = {digest(each.input): {"input": each.input, "output": each.output} for each in contract.examples}
    before, kinds = dict(examples), defaultdict(list)
    for each in corrections:
        kinds[_mistake(each)].append(each)
    for cases in sorted(kinds.values(), key=len, reverse=True):
        shown = [each for each in cases if digest(each.input) in examples]
        shortest = min(cases, key=lambda each: len(encode(each.case)))
        is_wanted = len(examples) < most and len(encode(shortest.case)) <= LONGEST
        for each in shown or [shortest] * is_wanted:
            examples[digest(each.input)] = {"input": each.input, "output": each.output}
    return [] if examples == before else list(examples.values())


def _mistake(correction: Correction) -> str:
    """The fields that were wrong, each with its right value where that is a label."""
    was, right = (v if isinstance(v, dict) else {"": v} for v in (correction.was, correction.output))
    wrong = {name: right.get(name) for name in was.keys() | right.keys() if was.get(name) != right.get(name)}
    return digest(
        {n: v if isinstance(v, bool) or (isinstance(v, str) and len(v) < 30) else None for n, v in wrong.items()}
    )


def _fits(contract: Contract, correction: Correction) -> bool:
    return not contract.input.problems(correction.input, "") and not contract.output.problems(correction.output, "")


def _read(path: Path) -> str:
    return read_text(path) if path.exists() else ""


def _with_cases(path: Path, corrections: Iterable[Correction]) -> str:
    """People's own lines stay as they are, unless a correction has the same input."""
    cases, lines = {digest(each.input): each.case for each in corrections}, []
    for number, line in enumerate(_read(path).rstrip().split("\n"), 1):
        try:
            case = json.loads(line) if line.strip() else {}
            newer = cases.pop(digest(case.get("input")), None)
        except ValueError, AttributeError, RecursionError:
            raise UsageError(f"cases/{path.name}:{number}: should be one JSON object on a line") from None
        lines.append(_line(case | newer) if newer and case | newer != case else line)
    return "\n".join([*lines, *map(_line, cases.values()), ""]).lstrip("\n")


def _line(value: Any) -> str:
    # JSON that is YAML too: its readers would take these characters for line breaks, or refuse them.
    return "".join(
        c if c.isprintable() else f"\\u{ord(c):04x}" if ord(c) < 0x10000 else c
        for c in json.dumps(value, ensure_ascii=False)
    )


def with_examples(text: str, where: Sequence[str], examples: Sequence[Any]) -> str:
    """Set `examples` in the mapping at `where`, and leave every other character of the file as it is."""
    from ruamel.yaml import YAML

    node = YAML(typ="safe", pure=True).compose(text)
    for name in where:
        node = next((value for key, value in node.value if key.value == name), None)
        if node is None or node.anchor:
            raise UsageError(f"cannot add examples to {'.'.join(where)}, which YAML shares with another entry")
    old = next(((key, value) for key, value in node.value if key.value == "examples"), None)
    indent = " " * (old[0] if old else node.value[0][0]).start_mark.column
    lines = [_line(example) for example in examples]
    new = (
        f"examples: [{', '.join(lines)}]"
        if node.flow_style
        else "examples:" + "".join(f"\n{indent}  - {line}" for line in lines)
    )
    if old:
        return text[: old[0].start_mark.index] + new + text[_end(text, old[1]) :]
    start = node.value[0][0].start_mark.index
    return text[:start] + new + (", " if node.flow_style else f"\n{indent}") + text[start:]


def _end(text: str, node: Any) -> int:
    """Where a value's own text ends. The mark of a block lies past the comments that follow it."""
    while node.id != "scalar" and not node.flow_style:
        node = node.value[-1][1] if node.id == "mapping" else node.value[-1]
    return len(text[: node.end_mark.index].rstrip())
