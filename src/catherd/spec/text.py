"""Text files, in whatever encoding they were saved."""

from pathlib import Path

from catherd.spec.errors import UsageError


def read_text(path: Path, encoding: str | None = None) -> str:
    import chardet

    try:
        data = path.read_bytes()
        encoding = encoding or chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True)["encoding"]
        return data.decode(encoding or "utf-8").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path.name}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"cannot read {path.name} as text ({error}); save it as UTF-8") from None
