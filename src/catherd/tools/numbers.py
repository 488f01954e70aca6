"""Reads a column of text as numbers, with either decimal mark, or says why it cannot."""

from collections.abc import Callable
from typing import Any

from catherd.spec.errors import UsageError

_GAP = r"[ '\x{2019}\x{a0}\x{202f}]"
_CURRENCY = "[$€£¥₹]"
_MISSING = "('n/a', 'na', '#n/a', 'null', 'none', 'nan', '-', '\u2013', '\u2014')"


def _pattern(decimal: str) -> str:
    mark, group = (r"\.", ",") if decimal == "." else (",", r"\.")
    # A leading zero makes it a code, such as a postcode, and not a number.
    whole = rf"(0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}({group}\d{{3}}){{1,5}}|[1-9]\d{{0,2}}({_GAP}\d{{3}}){{1,5}})"
    return rf"[-+]?({whole}({mark}\d+)?|{mark}\d+)([eE](-\d\d?|\+[01]?\d))?"


def as_number(query: Callable[..., list[tuple[Any, ...]]], column: str, decimal: str | None, separator: str) -> str:
    """SQL that gives the exact value of each cell. The whole column decides which mark is the decimal one."""
    cell = f"CAST({column} AS VARCHAR)"
    bare = f"regexp_replace(replace({cell}, '\u2212', '-'), '\\s*{_CURRENCY}\\s*', '')"
    text = f"CASE WHEN lower({cell}) NOT IN {_MISSING} THEN regexp_replace({bare}, '^\\((.+)\\)$', '-\\1') END"

    def misfit(*marks: str) -> str | None:
        tests = " AND ".join(f"NOT regexp_full_match({text}, ?)" for _ in marks)
        rows = query(f"SELECT {cell} FROM t WHERE {tests} LIMIT 1", *map(_pattern, marks))
        return str(rows[0][0])[:40] if rows else None

    marks = [decimal] if decimal else [".", ","]
    if (value := misfit(*marks)) is not None:
        raise UsageError(f"holds '{value}', which is not a number")
    [(filled, currencies, marked, has_comma)] = query(
        f"SELECT count({text}), count(DISTINCT nullif(regexp_extract({cell}, '{_CURRENCY}'), '')),"
        f" min({cell}) FILTER (regexp_matches({cell}, '[.,]')), bool_or(contains({cell}, ',')) FROM t"
    )
    if code := query(f"SELECT {cell} FROM t WHERE regexp_full_match({cell}, '\\+[\\d ]{{8,}}') LIMIT 1"):
        raise UsageError(f"holds '{code[0][0]}', which is a code and not a number")
    if not filled:
        raise UsageError("holds no numbers")
    if currencies > 1:
        raise UsageError("holds amounts in several currencies")
    fitting = [mark for mark in marks if misfit(mark) is None] if marked else marks[:1]
    if not fitting:
        raise UsageError(f"mixes decimal points and decimal commas ('{misfit(',')}' and '{misfit('.')}')")
    # Whoever separates fields with commas does not write 1.234 for a thousand and more.
    if len(fitting) > 1 and (separator != "," or has_comma):
        raise UsageError(f"holds '{marked}', whose mark could be decimal or for thousands; set `decimal` on the source")
    digits = (
        f"regexp_replace({text}, '{_GAP.replace(chr(39), chr(39) * 2)}|[{',' if fitting[0] == '.' else '.'}]', '', 'g')"
    )
    return f"CAST(replace({digits}, ',', '.') AS DECIMAL(38, 18))"
