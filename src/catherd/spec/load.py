"""From a team's folder to its definition, gathering every fault on the way."""

import dataclasses
import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from pydantic import ValidationError

from catherd.spec import code
from catherd.spec.access import Access
from catherd.spec.agent import Agent
from catherd.spec.definition import SECTIONS, Definition, adapter, keys
from catherd.spec.document import Documents
from catherd.spec.errors import Fault, UsageError, Where, unknown
from catherd.spec.guards import Guard, Guards
from catherd.spec.limits import TeamLimits
from catherd.spec.models import DeclaredModel
from catherd.spec.oversight import Channel
from catherd.spec.settings import DeclaredSource, Resource
from catherd.spec.tool import Tool
from catherd.spec.toolkinds import DeclaredTool, kind_of

NAMED = ("agents", "contracts", "workflows")
SWAPPED = ("models", "notify", "sources", "resources", "tools")
KEYS = (*NAMED, *SWAPPED, "limits", "guards", "access", "profiles")
_SUFFIXES = (".yaml", ".yml")
_KINDS = {"string": "text", "dict": "a mapping", "dataclass": "a mapping", "list": "a list", "int": "a whole number"}


def team_folder(where: str | os.PathLike[str]) -> Path:
    path = Path(where).expanduser().resolve()
    return path.parent if path.stem == "team" and path.is_file() else path


def team_file(folder: Path) -> Path:
    for suffix in _SUFFIXES:
        if (path := folder / f"team{suffix}").is_file():
            return path
    raise UsageError(f"there is no team.yaml in {folder}; name the team with --team, or start one with `catherd init`")


class Loader:
    """Reads a team. An entry with a fault is kept without the faulty part, so that lint still sees the rest."""

    def __init__(self, folder: Path, builtins: Mapping[str, Tool], declare: Callable[..., list[Tool]]) -> None:
        self.folder, self.tools, self._declare = folder, dict(builtins), declare
        self.documents = Documents(folder)
        self.faults = self.documents.faults
        self.tools_failed = False

    def load(self, profile: str | None, given: Mapping[str, Mapping[str, Any]]) -> Definition:
        raw = self._mapping(self.documents.read(team_file(self.folder)), ())
        self._known_keys(raw, KEYS, ())
        sections = {key: self._mapping(raw.get(key), (key,)) for key in KEYS if key != "guards"}
        for section in NAMED:
            self._read_folder(section, sections[section])
        self._swap(sections, profile)
        with code.importing_from(self.folder):
            self._find_tools()
            for made in self._each(sections, "tools", self._declared_tools).values():
                self.tools |= {each.name: each for each in made}
            guards = self.build(Guards, raw["guards"], ("guards",)) if raw.get("guards") else None
            named = {section: self._each(sections, section, self._named) for section in NAMED}
            resources = self._each(sections, "resources", self._resource)
        return Definition(
            **named,
            sources=self._each(sections, "sources", lambda entry, where: self.build(DeclaredSource, entry, where)),
            models=self._each(sections, "models", lambda entry, where: self.build(DeclaredModel, entry, where))
            | dict(given.get("models", {})),
            limits=self.build(TeamLimits, sections["limits"], ("limits",)) or TeamLimits(),
            notify=self._each(sections, "notify", lambda entry, where: self.build(Channel, entry, where)),
            access=self.build(Access, sections["access"], ("access",)) or Access(),
            tools=self.tools,
            guards=guards or (),
            resources=resources | dict(given.get("resources", {})),
            profile=profile,
        )

    def located(self, lint: Iterable[Fault]) -> list[Fault]:
        """All faults in the order of the files, less those that only follow from an earlier one."""
        found = [] if self.documents.unreadable else lint
        bad = [fault.where for fault in self.faults if fault.where]
        lost = [f"'{where[1]}'" for where in bad if where[0] in SWAPPED and len(where) > 1]
        lost += ["unknown tool"] if self.tools_failed else []
        fresh = [
            fault
            for fault in found
            if not any(fault.where[: len(where)] == where for where in bad)
            and not any(text in fault.message.partition(";")[0] for text in lost)
        ]
        located = {self.documents.locate(fault) for fault in (*self.faults, *fresh)}
        return sorted(located, key=lambda fault: (fault.file, fault.line, str(fault)))

    def build(self, kind: Any, entry: Any, where: Where, again: bool = False) -> Any:
        try:
            return adapter(kind).validate_python(entry)
        except ValidationError as invalid:
            errors = invalid.errors()
        except UsageError as error:
            self.faults.append(Fault(where, str(error)))
            return None
        for problem in errors:
            if not (again and problem["type"] in ("missing", "value_error")):
                self._explain(kind, problem, where)
        # From the back, so that dropping an item of a list does not move the next one.
        dropped = [_drop(entry, problem["loc"]) for problem in reversed(errors)]
        return self.build(kind, entry, where, again=True) if any(dropped) else None

    def _explain(self, kind: Any, problem: Any, where: Where) -> None:
        place, category = problem["loc"], problem["type"]
        cause = problem.get("ctx", {}).get("error")
        if category == "unexpected_keyword_argument":
            message = unknown("key", place[-1], _keys_at(kind, place[:-1]))
        elif category == "missing":
            message = "is required"
        elif category == "string_type" and isinstance(problem["input"], int | float):
            message = "should be text; put it in quotes"
        elif category.endswith("_type") and category[:-5] in _KINDS:
            message = f"should be {_KINDS[category[:-5]]}"
        elif category == "is_instance_of":
            message = "should be a list"
        else:
            message = str(cause or problem["msg"].removeprefix("Input "))
        self.faults.append(self._in_code(cause) or Fault((*where, *place), message))

    def _in_code(self, error: object) -> Fault | None:
        frames = error.frames if isinstance(error, code.CodeError) else []
        own = [(Path(file), line) for file, line in frames if Path(file).is_relative_to(self.folder)]
        own = [(file, line) for file, line in own if "site-packages" not in file.parts]
        return Fault((), str(error), own[-1][0].relative_to(self.folder).as_posix(), own[-1][1]) if own else None

    def _mapping(self, value: Any, where: Where) -> dict[str, Any]:
        if value is not None and not isinstance(value, dict):
            self.faults.append(Fault(where, "should be a mapping of `name: value` lines"))
        return value if isinstance(value, dict) else {}

    def _known_keys(self, entry: dict[str, Any], known: Iterable[str], where: Where) -> None:
        self.faults += [Fault((*where, key), unknown("key", key, known)) for key in entry if key not in known]

    def _each(self, sections: dict[str, Any], section: str, build: Callable[[Any, Where], Any]) -> dict[str, Any]:
        built = {name: build(entry, (section, name)) for name, entry in sections[section].items()}
        return {name: entry for name, entry in built.items() if entry is not None}

    def _read_folder(self, section: str, entries: dict[str, Any]) -> None:
        for path in sorted((self.folder / section).glob("[!.]*")):
            if path.suffix in _SUFFIXES and path.stem in entries:
                first = ":".join(map(str, self.documents.places[section, path.stem]))
                self.faults.append(Fault((), f"'{path.stem}' is already declared at {first}", f"{section}/{path.name}"))
            elif path.suffix in _SUFFIXES:
                entries[path.stem] = self.documents.read(path, (section, path.stem))

    def _swap(self, sections: dict[str, Any], profile: str | None) -> None:
        places = self.documents.places
        if profile and profile not in sections["profiles"]:
            self.faults.append(Fault(("profiles",), unknown("profile", profile, sections["profiles"])))
        for name, declared in sections["profiles"].items():
            swaps = self._mapping(declared, ("profiles", name))
            self._known_keys(swaps, (*SWAPPED, "limits"), ("profiles", name))
            for section in swaps.keys() & {*SWAPPED, "limits"} if name == profile else ():
                sections[section] |= self._mapping(swaps[section], ("profiles", name, section))
        places |= {where[2:]: at for where, at in places.items() if where[:2] == ("profiles", profile) and where[3:]}

    def _named(self, entry: Any, where: Where) -> Any:
        entry = self._mapping(entry, where)
        if entry.get("name", where[1]) != where[1]:
            self.faults.append(Fault((*where, "name"), f"differs from '{where[1]}', which is its key or file name"))
        kept = entry | {"name": where[1]}
        built = self.build(SECTIONS[str(where[0])], kept, where)
        if built and where[0] == "agents" and "run" in entry.keys() - kept.keys():
            return self.build(Agent, kept | {"run": print}, where)  # it is a Python agent all the same
        return built

    def _resource(self, entry: Any, where: Where) -> Any:
        if isinstance(entry, dict) and "make" in entry:
            return self.build(Resource, entry, where)
        return Resource(make=lambda value: value, args={"value": entry})

    def _declared_tools(self, entry: Any, where: Where) -> list[Tool] | None:
        try:
            declared = self.build(*kind_of(str(where[1]), entry), where)
            if declared:
                return self._declare(str(where[1]), declared, self.folder)
        except (ValueError, UsageError) as error:
            self.faults.append(self._in_code(error) or Fault(where, str(error)))
        self.tools_failed |= isinstance(entry, dict) and entry.get("use") == "mcp"  # its tools' names are unknown
        return None

    def _find_tools(self) -> None:
        modules = [f"tools.{path.stem}" for path in sorted((self.folder / "tools").glob("[!._]*.py"))]
        if (self.folder / "tools.py").is_file() and modules:
            self.faults.append(Fault((), "keep the tools in tools.py or in tools/, not in both", "tools.py"))
        if (self.folder / "tools.py").is_file() or (self.folder / "tools/__init__.py").is_file():
            modules.insert(0, "tools")
        found: dict[str, Tool] = {}
        for name in modules:
            try:
                module = code.load_module(name)
            except code.CodeError as error:
                self.faults.append(self._in_code(error) or Fault((), str(error)))
                self.tools_failed = True
                continue
            for _, each in inspect.getmembers(module, lambda member: isinstance(member, Tool)):
                if found.setdefault(each.name, each) is not each:
                    self.faults.append(Fault((), f"two tools are called '{each.name}'", f"{name.replace('.', '/')}.py"))
        self.tools |= found


def _drop(entry: Any, place: Where) -> bool:
    """Remove the innermost value on the way to `place`."""
    if not place or not isinstance(entry, dict | list):
        return False
    key: Any = place[0]
    if key not in (entry if isinstance(entry, dict) else range(len(entry))):
        return False
    if _drop(entry[key], place[1:]):
        return True
    # An item of a list leaves a stand-in, so that those after it keep their lines.
    if isinstance(entry, list) and entry[key] != "true":
        entry[key] = "true"
    else:
        del entry[key]
    return True


def _keys_at(kind: Any, place: Where) -> list[str]:
    """The keys that the declaration at `place` can have."""
    while not dataclasses.is_dataclass(kind):
        inner = [arg for arg in get_args(kind) if arg not in (str, type(None))]
        if not inner:
            return []
        kind = inner[0]
    hints = get_type_hints(kind)
    for index, part in enumerate(place):
        if part in hints and (found := _keys_at(hints[str(part)], place[index + 1 :])):
            return found
    return list(keys(kind))


def file_schema() -> dict[str, Any]:
    """The JSON Schema of team.yaml, for editors."""
    from pydantic import ConfigDict, create_model

    def section(kind: Any) -> Any:
        return dict[str, kind], {}

    closed = ConfigDict(extra="forbid")
    swapped: dict[str, Any] = {
        "models": section(DeclaredModel),
        "sources": section(DeclaredSource),
        "resources": section(Any),
        "tools": section(DeclaredTool),
        "notify": section(Channel),
        "limits": (TeamLimits, {}),
    }
    named: dict[str, Any] = {name: section(SECTIONS[name]) for name in NAMED}
    profile = create_model("Profile", __config__=closed, **swapped)
    schema: dict[str, Any] = create_model(
        "Team",
        __config__=closed,
        **named,
        **swapped,
        guards=(list[Guard], []),
        access=(Access, {}),
        profiles=section(profile),
    ).model_json_schema()
    for name in NAMED:
        schema["$defs"][SECTIONS[name].__name__].pop("required")  # the name is the entry's key
    return schema
