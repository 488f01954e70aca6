"""Images and PDFs for a model to look at. Like any bulk, they come from a source that the agent is granted."""

import base64
import re
from pathlib import Path

from catherd.harness.gate import Gate
from catherd.models.base import Attachment
from catherd.spec.errors import Failure, UsageError, unknown
from catherd.spec.expression import ExpressionError, fill
from catherd.spec.threads import in_thread

MAX_FILES = 100
MAX_BYTES = 50_000_000
IMAGE_TOKENS, PAGE_TOKENS, PAGE_BYTES = 1600, 3000, 50_000
# Providers refuse a file whose stated type is not its real one, so the name is not trusted.
_TYPES = {
    "image/png": rb"\x89PNG",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb".{0,1024}%PDF-",
}


async def attachments(gate: Gate, key: str) -> tuple[Attachment, ...]:
    """The files that the contract attaches. The journal keeps their names and the versions of their sources."""
    task = gate.task
    try:
        files, versions = await task.attend(in_thread(lambda: _read(gate)))
    except ExpressionError as error:
        raise Failure("bad_expression", f"attach: {error}") from None
    except (UsageError, OSError) as error:
        raise Failure("bad_source", f"attach: {error}") from None
    if key not in task.mailbox.records:
        task.mailbox.write(key, "attached", {"files": [file.name for file in files], "sources": versions})
    return files


def _read(gate: Gate) -> tuple[tuple[Attachment, ...], dict[str, object]]:
    paths: dict[str, Path] = {}
    versions: dict[str, object] = {}
    for filled in fill(list(gate.contract.attach), {"input": gate.task.message.input}):
        for name in map(str, filled if isinstance(filled, list) else [filled]):
            source = gate.sources.get(name) or next((s for s in gate.sources.values() if name in s.paths), None)
            if source is None:
                known = [*gate.sources, *(label for each in gate.sources.values() for label in each.paths)]
                raise UsageError(unknown("source or file", name, known))
            paths |= source.paths if name == source.name else {name: source.paths[name]}
            versions[source.name] = source.version
    if len(paths) > MAX_FILES or sum(path.stat().st_size for path in paths.values()) > MAX_BYTES:
        raise UsageError(f"a task can have {MAX_FILES} files attached, of {MAX_BYTES:,} bytes in all")
    return tuple(_attachment(label, path) for label, path in paths.items()), versions


def _attachment(label: str, path: Path) -> Attachment:
    if path.resolve() != path:
        raise UsageError(f"{label} has been replaced by a link")
    data = path.read_bytes()
    kind = next((kind for kind, start in _TYPES.items() if re.match(start, data, re.DOTALL)), None)
    if kind is None:
        raise UsageError(f"{label} is not a PNG, JPEG, GIF or WebP image, or a PDF")
    tokens = IMAGE_TOKENS
    if kind == "application/pdf":  # where its pages are compressed out of sight, its size stands in
        tokens = PAGE_TOKENS * (len(re.findall(rb"/Type\s*/Page\b", data)) or 1 + len(data) // PAGE_BYTES)
    return Attachment(Path(label).name, kind, base64.b64encode(data).decode(), tokens)
