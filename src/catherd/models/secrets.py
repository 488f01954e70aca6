"""Keeps a model's keys out of its errors, which go to the journal, the logs and the caller."""

import base64
import re
from urllib.parse import quote, unquote, urlsplit

from catherd.spec.models import ModelSettings
from catherd.spec.values import brief

SHORTEST = 6  # anything shorter, such as "1" or "none", would be found in ordinary words
MAX_MESSAGE = 600
_USERINFO = re.compile(r"(?<=://)[^/\s@]{1,500}@")  # a proxy's password comes from the environment


def redacted(text: str, settings: ModelSettings) -> str:
    """Secrets go first and the text is shortened after, so that no part of one is left."""
    for secret in sorted(_secrets(settings), key=len, reverse=True):
        text = text.replace(secret, "[secret]")
    return brief(_USERINFO.sub("[secret]@", text), MAX_MESSAGE)


def _secrets(settings: ModelSettings) -> set[str]:
    found = [
        settings.api_key or "",
        *(word for value in settings.headers.values() for word in (value, value.split(" ")[-1])),
    ]
    try:
        url = urlsplit(settings.base_url or "")
    except ValueError:
        found.append(settings.base_url or "")
    else:
        found += [unquote(pair.partition("=")[2]) for pair in url.query.split("&")]
        if url.username is not None:
            user, password = unquote(url.username), unquote(url.password or "")
            found += [password or user, base64.b64encode(f"{user}:{password}".encode()).decode()]
    kept = [secret for secret in map(str.strip, found) if len(secret) >= SHORTEST]
    return {form for secret in kept for form in (secret, quote(secret), quote(secret, safe=""))}
