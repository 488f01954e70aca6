"""Text files, in whatever encoding they were saved."""

import json
import re
from pathlib import Path
from typing import Any

from catherd.spec.errors import UsageError

# Unicode and the Windows code pages. Given rarer ones to choose from, detection goes wrong on short files.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "gb18030", "big5hkscs"]
_ENCODINGS += [f"cp{page}" for page in (932, 949, *range(1250, 1258))]

UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]")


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


def safe(text: str) -> str:
    """A model's text must not steer the terminal, nor hide or reorder a part of what a person is asked to approve."""
    return UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def read_unique(text: str | bytes) -> Any:
    """JSON that means the same to every reader of it. Raises ValueError or RecursionError."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("it has the same key twice")
        return found

    return json.loads(text, object_pairs_hook=unique)
