"""Files that users send, to stand in for a source. A file's id is the hash of its content and its name."""

import hashlib
import os
import re
import tempfile
from collections.abc import AsyncIterable
from pathlib import Path

from catherd.server.problems import Refusal
from catherd.spec.errors import InputError
from catherd.spec.threads import in_thread
from catherd.spec.values import digest

QUOTA = 2_000_000_000
_NAME = r'(?![.~])[^\x00-\x1f\x7f/\\:*?"<>|]+'


class Uploads:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    async def save(self, user: str, name: str, chunks: AsyncIterable[bytes]) -> str:
        if not re.fullmatch(_NAME, name) or len(name.encode()) > 200 or name.endswith(".env"):
            raise InputError(["name: should be a plain file name of 200 bytes at most, and not that of a hidden file"])
        own = self._own(user)
        own.parent.mkdir(0o700, parents=True, exist_ok=True)
        own.mkdir(exist_ok=True)
        (self.folder / ".gitignore").write_text("*\n")
        room = QUOTA - await in_thread(lambda: sum(path.stat().st_size for path in own.glob("*/*")))
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            content, part = hashlib.sha256(), Path(scratch, "part")
            with part.open("wb") as file:  # noqa: ASYNC230 (a chunk goes only as far as the page cache)
                async for chunk in chunks:
                    content.update(chunk)
                    if file.tell() + file.write(chunk) > room:
                        raise Refusal(413, f"one user's files can hold {QUOTA:,} bytes in all")
            path = own / content.hexdigest()[:24] / name
            await in_thread(lambda: _keep(part, path))
        return path.relative_to(own).as_posix()

    def path(self, user: str, file_id: str, field: str) -> Path:
        if re.fullmatch(f"[0-9a-f]{{24}}/{_NAME}", file_id) and os.path.isfile(path := self._own(user) / file_id):
            return path
        raise InputError([f"{field}: you have sent no file with this id; PUT it to /v1/files/NAME first"])

    def _own(self, user: str) -> Path:
        return self.folder / digest(user)[:16]


def _keep(part: Path, path: Path) -> None:
    """A run that is acknowledged counts on its files, so they are on the disk first."""
    if path.exists():
        return
    path.parent.mkdir(exist_ok=True)
    part.replace(path)
    for each in (path, *path.parents[:3]) if os.name == "posix" else (path,):
        handle = os.open(each, os.O_RDONLY if each.is_dir() else os.O_RDWR)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
