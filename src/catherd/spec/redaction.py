"""Finding secrets and personal data in text. Every repetition is bounded, so the time grows with the text alone."""
# ruff: noqa: E501

import ipaddress
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

_WORDS = r"(?:password|passwd|secret|token|api[_-]?key|access[_-]?key|private[_-]?key|authorization)"
_SECRET_NAME = re.compile(rf"(?:{_WORDS}|secret[_-]?key)$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"(?:^|_)(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASS)$", re.IGNORECASE)
_MIN_SECRET = 8  # a shorter value, such as `true`, is too likely to stand in ordinary text


def _is_card(text: str) -> bool:
    digits = [int(char) for char in reversed(text) if char.isdigit()]
    return sum(digits[::2] + [sum(divmod(2 * digit, 10)) for digit in digits[1::2]]) % 10 == 0


def _iban(text: str) -> str | None:
    """The longest start of the text that is an IBAN, since a word in capitals may follow it."""
    while len(packed := text.replace(" ", "")) >= 15:
        if int("".join(str(int(char, 36)) for char in packed[4:] + packed[:4])) % 97 == 1:
            return text
        text = text.rpartition(" ")[0]
    return None


def _is_ip(text: str) -> bool:
    try:
        return any(map(str.isdigit, text)) and bool(ipaddress.ip_address(text))
    except ValueError:
        return False


def _if(test: Callable[[str], bool]) -> Callable[[str], str | None]:
    return lambda text: text if test(text) else None


# Each rule is a kind, a pattern, and what picks the part to hide from the match (or from its group `it`).
_RULES: list[tuple[str, str, Callable[[str], str | None]]] = [
    ("secrets", r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----(?:[^-]|-(?!----)){0,16000}(?:-----END [A-Z ]{1,50}-----)?", str),
    ("secrets", r"(?<![\w-])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|AIza)[\w-]{16,512}", str),
    ("secrets", r"\bhf_[A-Za-z0-9]{30,64}|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b", str),
    ("secrets", r"(?<![\w-])eyJ[\w-]{8,4000}\.eyJ[\w-]{8,8000}\.[\w-]{0,2000}", str),
    ("secrets", r"(?i:\bbearer |\bauthorization: basic )(?P<it>[\w.~+/=-]{12,4000})", str),
    ("secrets", r"://[^\s:/@]{0,200}:(?P<it>[^\s/@\[]{1,200})@", str),
    ("secrets", rf"""(?i:{_WORDS})(?:[_-]?(?i:key))?["']? ?[:=] ?["']?(?P<it>(?!\[|Bearer |Basic )[^\s"',;&]{{4,512}})""", str),
    ("email", r"(?<![\w.%+'-])[\w.%+'-]{1,128}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,8}", str),
    ("iban", r"\b[A-Z]{2}\d{2}(?: ?[A-Z0-9]){11,30}\b", _iban),
    ("card", r"(?<![0-9.])[2-6](?:[0-9]{12,18}|[0-9]{3}([ -])[0-9]{4,6}\1[0-9]{4,5}(?:\1[0-9]{4})?)(?![0-9])", _if(_is_card)),
    ("ssn", r"(?<![\d-])(?!000|666|9)\d{3}-(?!00)\d{2}-(?!0000)\d{4}(?![\d-])", str),
    ("ip", r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\w|\.\d)|(?<![\w:])(?:[0-9A-Fa-f]{0,4}:){2,7}[0-9A-Fa-f]{1,4}(?![\w:])", _if(_is_ip)),
    ("phone", r"(?<![\w+])\+[1-9](?:[ .()-]{0,2}\d){7,14}(?!\d)", str),
    ("phone", r"(?<![\w.-])(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}(?![\d-])|(?<![\w.:-])0\d{2,4}[ /]\d{3,4} ?\d{3,4}(?!\d)", str),
]  # fmt: skip


class Redactor:
    def __init__(self, kinds: Sequence[str], patterns: Sequence[str], env: Mapping[str, str]) -> None:
        self._rules = [rule for rule in _RULES if rule[0] in kinds] + [("text", pattern, str) for pattern in patterns]
        self._secrets = "secrets" in kinds
        known = [v for name, v in env.items() if len(v) >= _MIN_SECRET and _SECRET_VARIABLE.search(name)]
        self._known = sorted(known, key=len, reverse=True) if self._secrets else []

    def text(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, _mark("secrets"))
        for kind, pattern, pick in self._rules:
            text = re.sub(pattern, _hider(kind, pick), text)
        return text

    def field(self, name: str, value: Any) -> Any:
        """The value of a field whose name says that it is a secret."""
        return _mark("secrets") if self._secrets and isinstance(value, str) and _SECRET_NAME.search(name) else value


def _mark(kind: str) -> str:
    return f"[redacted {'secret' if kind == 'secrets' else kind}]"


def _hider(kind: str, pick: Callable[[str], str | None]) -> Callable[[re.Match[str]], str]:
    def hide(found: re.Match[str]) -> str:
        group = "it" if found.groupdict().get("it") else 0
        if not (hidden := pick(found[group])):
            return found[0]
        start = found.start(group) - found.start()
        return found[0][:start] + _mark(kind) + found[0][start + len(hidden) :]

    return hide
