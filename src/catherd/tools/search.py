"""Full-text search, ranked by SQLite's BM25."""

import re
import sqlite3
import threading
import unicodedata
from collections.abc import Iterable, Iterator

PASSAGE = 500
MAX_TERMS = 64
# Scripts that put no space between words: Han, kana, Hangul and Thai.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0003134f]+")
_COMMON = re.compile(
    "a|an|and|are|as|at|be|by|can|do|does|for|from|has|have|how|i|if|in|is|it|my|not|of|on|or|that|the|this|to|was"
    "|what|when|where|which|why|will|with|you|your"
)


class Index:
    def __init__(self, passages: Iterable[tuple[str, str]]) -> None:
        self._passages = list(passages)
        self._lock = threading.Lock()
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        self._db.execute("CREATE VIRTUAL TABLE words USING fts5(text, content='', tokenize='porter unicode61')")
        rows = (
            (at, _spaced(f"{path.rpartition('/')[2].rpartition('.')[0]} {text}"))
            for at, (path, text) in enumerate(self._passages)
        )
        self._db.executemany("INSERT INTO words (rowid, text) VALUES (?, ?)", rows)

    def __del__(self) -> None:
        self._db.close()

    def search(self, query: str, limit: int) -> list[tuple[float, str, str]]:
        """The best passages, each as its rank (lower is better), its path and its text."""
        words = list(dict.fromkeys(re.findall(r"[^\s\x00-\x2f\x3a-\x40\x5b-\x60\x7b-\x7f]+", _spaced(query).lower())))
        terms = [word for word in words if not _COMMON.fullmatch(word)] or words
        # In quotes, a word is only a word to FTS5.
        match = " OR ".join(f'"{term}"' for term in terms[:MAX_TERMS]) or '""'
        with self._lock:
            sql = "SELECT rank, rowid FROM words WHERE words MATCH ? ORDER BY rank LIMIT ?"
            return [(rank, *self._passages[at]) for rank, at in self._db.execute(sql, (match, limit))]


def passages(text: str) -> Iterator[str]:
    """Cut a text into pieces of about a paragraph, each of which stands in it word for word."""
    start = 0
    while start < len(text):
        window = text[start : start + PASSAGE]
        if start + PASSAGE < len(text):
            ends = (window.rfind(mark, PASSAGE // 3) for mark in ("\n\n", "\n", ". ", "。", " "))
            window = window[: next((end + 1 for end in ends if end > 0), PASSAGE)]
        start += len(window)
        if window.strip():
            yield window.strip()


def _spaced(text: str) -> str:
    """Index unspaced text by single characters and by pairs, which finds words without a dictionary."""

    def pieces(found: re.Match[str]) -> str:
        run = found[0]
        return f" {' '.join(run)} {' '.join(run[at : at + 2] for at in range(len(run) - 1))} "

    return text if text.isascii() else _UNSPACED.sub(pieces, unicodedata.normalize("NFKC", text))
