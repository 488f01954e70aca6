"""Finds the GGUF file of an embedded model, downloading and converting it the first time."""

import os
import re
from pathlib import Path

from catherd.spec.errors import UsageError
from catherd.spec.values import digest

_NEEDED = ["*.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]


def origin(name: str, folder: Path) -> Path | str:
    """A file or folder on this machine, or a name on the hub: `owner/repo`, or `owner/repo/file.gguf`."""
    if (path := folder / Path(name).expanduser()).exists():
        return path.resolve()
    # A mistyped path must not be taken for a stranger's repository.
    is_file = name.endswith(".gguf") and (name.count("/") < 2 or (folder / name.split("/")[0]).exists())
    if is_file or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(/.+\.gguf)?", name):
        raise UsageError(f"there is no file or folder '{name}', and a name on the hub has the form owner/repo")
    return name


def fetch(origin: Path | str) -> Path:
    if isinstance(origin, Path) and origin.is_file():
        return origin
    stamps = [path.stat().st_mtime_ns for path in sorted(origin.glob("*.*"))] if isinstance(origin, Path) else []
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "catherd/models"
    target = cache / f"{Path(origin).name}-{digest(str(origin), stamps)[:8]}.gguf"
    if target.exists():
        return target
    found = origin if isinstance(origin, Path) else _download(origin)
    if found.is_file():
        return found

    from filelock import FileLock

    from catherd.models.convert import convert

    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            # The final name is given only to a file that is whole and on the disk.
            convert(found, partial := target.with_suffix(".partial"))
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(target)
    return target


def hub_file(repository: str, name: str) -> Path:
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(repository, name)
    return Path(cached if isinstance(cached, str) else hub.hf_hub_download(repository, name))


def _download(name: str) -> Path:
    """The hub's client shows progress, resumes a broken download, and only then names the file."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub as hub

    owner, repo, *file = name.split("/", 2)
    if file:
        return hub_file(f"{owner}/{repo}", file[0])
    folder = Path(hub.snapshot_download(name, allow_patterns=_NEEDED))
    if not any(folder.glob("*.safetensors")):
        raise ValueError(f"it has no safetensors weights; name one GGUF file, as in {name}/FILE.gguf")
    return folder
