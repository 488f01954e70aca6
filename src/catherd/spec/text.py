"""Text files, in whatever encoding they were saved."""

from pathlib import Path

from catherd.spec.errors import UsageError

# Unicode and the Windows code pages. Given rarer ones to choose from, detection goes wrong on short files.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs"]
_ENCODINGS += [f"cp{page}" for page in (932, 949, *range(1250, 1258))]


def read_text(path: Path, encoding: str | None = None) -> str:
    import chardet

    try:
        data = path.read_bytes()
        encoding = (
            encoding
            or chardet.detect(data, max_bytes=len(data) + 1, prefer_superset=True, include_encodings=_ENCODINGS)[
                "encoding"
            ]
        )
        return data.decode(encoding or "utf-8").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise UsageError(f"cannot read {path.name}: {error.strerror}") from None
    except (UnicodeError, LookupError) as error:
        raise UsageError(f"cannot read {path.name} as text ({error}); save it as UTF-8") from None
