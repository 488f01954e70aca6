"""Finds the table in a file as people save it: its separator, its header, and where its rows end."""

import csv
import datetime
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from catherd.spec.errors import UsageError
from catherd.spec.settings import Source
from catherd.spec.text import read_text
from catherd.spec.values import as_text

Row = list[str]
Lines = Iterator[tuple[int, Row]]  # each row with its line in the file

SEPARATORS = (",", ";", "\t", "|")
HEAD = 200
SAMPLE = 500_000
MAX_COLUMNS = 2000
MAX_BYTES = 1_000_000_000
_TOTAL = re.compile(
    r"((grand |sub-?)?totals?|sum|summe|gesamt\w*|totale|totaal|合计|总计|合計)( \w+)?\s*:?", re.IGNORECASE
)
_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?\d[\d.,' ]*[%)$€£¥]?")
csv.field_size_limit(max(csv.field_size_limit(), 16_000_000))


class Grid:
    """A header, and rows of the same width."""

    def __init__(self, path: Path, source: Source) -> None:
        self._source, self.separator = source, ""
        suffix = path.suffix.lower()
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"it is over {MAX_BYTES:,} bytes; save it as Parquet")
        if suffix in (".json", ".jsonl", ".ndjson"):
            self.header, self.rows = _records(read_text(path, source.encoding), is_lines=suffix != ".json")
        else:
            lines = self._sheet(path) if suffix in (".xlsx", ".xls", ".ods") else self._delimited(path)
            self.header, self.rows = self._table(lines)
        if len(self.header) > MAX_COLUMNS:
            raise UsageError(f"it has more than {MAX_COLUMNS:,} columns")

    def _delimited(self, path: Path) -> Lines:
        text = read_text(path, self._source.encoding)
        hint = re.match(r'"?sep=(.)"?\n', text)  # Excel's own way to name the separator
        text = text[hint.end() - 1 :] if hint else text
        self.separator = self._source.separator or (hint[1] if hint else _separator(text[:SAMPLE]))
        if len(self.separator) != 1:
            raise UsageError('`separator` is one character; write a tab as "\\t"')
        return _parsed(text, self.separator)

    def _sheet(self, path: Path) -> Lines:
        import python_calamine as calamine

        try:
            with path.open("rb") as file:
                book = calamine.CalamineWorkbook.from_filelike(file)
            shown = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
            names = [self._source.sheet] if self._source.sheet else shown
            sheets = {name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names}
        except calamine.CalamineError as error:
            raise UsageError(f"it cannot be opened as a spreadsheet: {error}") from None
        # A sheet of one column beside a wider one holds notes.
        filled = [n for n in names if sheets[n].width > 1] or [n for n in names if sheets[n].height] or names[:1]
        if len(filled) != 1:
            raise UsageError(f"it has several sheets ({', '.join(filled)}); choose one with `sheet` on the source")
        rows = sheets[filled[0]].to_python(skip_empty_area=False)
        return ((line, [cell_text(cell) for cell in row]) for line, row in enumerate(rows, 1))

    def _table(self, lines: Lines) -> tuple[Row, Iterator[Row]]:
        lines = ((line, row) for line, row in lines if "".join(row).strip())
        head = list(islice(lines, HEAD))
        if not head:
            raise UsageError("it is empty")
        start = self._header(head)
        line, header = head[start]
        header = [name.strip() for name in header]
        if not self._source.header_row and all(_NUMBER.fullmatch(name) for name in header if name):
            raise UsageError(f"line {line} holds numbers where the header should be; add one, or set `header_row`")
        body: Iterable[tuple[int, Row]] = chain(head[start + 1 :], lines)
        if self._source.skip_footer:
            body = list(body)[: -self._source.skip_footer]
        return header, self._body(header, body)

    def _header(self, head: list[tuple[int, Row]]) -> int:
        """Titles and notes above the header fill fewer cells than the rows of the table do."""
        if wanted := self._source.header_row:
            for at, (line, _) in enumerate(head):
                if line == wanted:
                    return at
            raise UsageError(f"`header_row` is {wanted}, and no row starts on that line")
        counts = [_filled(row) for _, row in head]
        wide = Counter(count for count in counts if count > 1)
        if not wide:
            # One column: only an empty line sets a title apart from the header.
            if len(head) > 2 and head[1][0] > head[0][0] + 1 and head[2][0] == head[1][0] + 1:
                raise UsageError(f"line {head[0][0]} may be a title or the header; set `header_row` on the source")
            return 0
        usual = max(wide, key=lambda count: (wide[count], count))
        start = next(at for at, count in enumerate(counts) if count >= usual)
        for at, (line, row) in enumerate(head[:start]):
            # A header can leave a column unnamed, as pandas does for its index.
            if counts[at] > 1 and counts[at] >= usual - 1 and at == start - 1 and line + 1 == head[start][0]:
                if not row[0].strip() or any(_NUMBER.fullmatch(cell.strip()) for cell in head[start][1]):
                    return at
                raise UsageError(f"line {line} or line {line + 1} could be the header; set `header_row` on the source")
        # A note as wide as the table, set apart by an empty line from rows that follow each other.
        for at in range(start + 1, min(start + 6, len(head) - 1)):
            is_apart = head[at][0] > head[at - 1][0] + 1 + "".join(head[at - 1][1]).count("\n")
            if (
                is_apart
                and _is_label_row(head[at][1])
                and any(re.search(r"\b\d|:$", cell.strip()) for cell in head[start][1])
            ):
                raise UsageError(
                    f"line {head[start][0]} or line {head[at][0]} could be the header; set `header_row` on the source"
                )
        return start

    def _body(self, header: Row, lines: Iterable[tuple[int, Row]]) -> Iterator[Row]:
        width, named = len(header), _filled(header)
        end = max(at for at, name in enumerate(header) if name) + 1
        first = next(at for at, name in enumerate(header) if name)
        line, row, ended, before, unlabelled = 0, header, 0, header, 0
        is_wary = self._source.skip_footer is None and named > 1
        for next_line, next_row in lines:
            ended, before, line, row = line, row, next_line, next_row
            if len(row) != width:
                if len(row) < end or "".join(row[width:]).strip():
                    raise UsageError(
                        f"line {line} has {len(row)} fields and the header has {width}; put quotes around text that"
                        f" holds the separator, or set `skip_footer` or `header_row` on the source if it is not data"
                    )
                row = (row + [""] * width)[:width]
            label = row[first].strip()
            if label == header[first] and [cell.strip() for cell in row] == header:
                continue  # the header again, where exports were joined or paged
            unlabelled += not label
            if is_wary and len(label) < 30 and _is_total(row):
                raise _not_data(line, row)
            yield row
        if is_wary and ended:
            is_apart = line > ended + 1 + "".join(before).count("\n")
            is_note = _filled(row) == 1 and row[first].strip() and (is_apart or named > 2)
            is_sum = (
                unlabelled == 1
                and not row[first].strip()
                and all(_NUMBER.fullmatch(c.strip()) for c in row if c.strip())
            )
            if is_note or is_sum:
                raise _not_data(line, row)


def _is_total(row: Row) -> bool:
    cells = filter(None, map(str.strip, row))
    if not _TOTAL.fullmatch(next(cells)):
        return False
    rest = [cell for cell in cells if cell != "-"]
    return bool(rest) and all(map(_NUMBER.fullmatch, rest))


def _not_data(line: int, row: Row) -> UsageError:
    return UsageError(
        f"line {line} ('{' '.join(row).strip()[:40]}') looks like a total or a note, not data; remove it, or set"
        " `skip_footer` on the source (0 if it is data)"
    )


def cell_text(cell: Any) -> str:
    if isinstance(cell, float):
        # Three decimals would read as a group of thousands, so a number that is known to be one gets a fourth.
        return str(int(cell)) if cell.is_integer() else re.sub(r"(\.\d{3})$", r"\g<1>0", repr(cell))
    if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
        return str(cell)
    return "" if cell is None else as_text(cell)


def _filled(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _is_label_row(row: Row) -> bool:
    return not any(_NUMBER.fullmatch(cell.strip()) for cell in row)


def _parsed(text: str, separator: str) -> Lines:
    # Spaces after a closing quote would stop a strict reader.
    text = re.sub(rf'"(?<!"") +(?=\n|{re.escape(separator)} *")', '"', text) if '" ' in text else text
    lines = io.TextIOWrapper(
        io.BytesIO(text.encode()), encoding="utf-8", newline="\n"
    )  # StringIO takes 4 bytes a letter
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=True)
    line = 1
    try:
        for row in reader:
            spanned = reader.line_num - line
            if spanned and separator == "\t" and 0 < "".join(row).count("\t") == spanned * (len(row) - 1):
                raise UsageError(
                    f"the quote on line {line} may be text, or join the lines up to {reader.line_num}; remove it"
                )
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"line {line} has a quote that is not closed or not doubled ({error})") from None


def _separator(sample: str) -> str:
    """The one under which the quotes make sense, and the most rows have the same number of fields."""
    scores = {}
    for separator in SEPARATORS:
        widths, is_sound = [], True
        try:
            for _, row in islice(_parsed(sample, separator), HEAD):
                widths += [len(row)] if "".join(row).strip() else []
        except UsageError as error:
            is_sound = len(sample) == SAMPLE and "end of data" in str(error)
        width, rows = max(Counter(widths).items(), key=lambda pair: pair[::-1], default=(1, 0))
        if width > 1:
            start = widths.index(width)
            scores[separator] = is_sound, start + rows == len(widths), rows, -start, width
    if not scores:
        first = sample.lstrip().partition("\n")[0]
        return next((separator for separator in SEPARATORS if separator in first), "\x1f")
    best, *others = sorted(scores, key=scores.__getitem__, reverse=True)
    if others and scores[others[0]] == scores[best]:
        raise UsageError(f"{best!r} or {others[0]!r} could be the separator; set `separator` on the source")
    return best


def _records(text: str, is_lines: bool) -> tuple[Row, Iterator[Row]]:
    """A list of objects, an object that holds one such list, or objects one after another."""
    decoder, space = json.JSONDecoder(), re.compile(r"\s*")
    values, at = [], len(text) - len(text.lstrip())
    try:
        while at < len(text):
            value, at = decoder.raw_decode(text, at)
            values.append(value)
            at = space.match(text, at).end()  # type: ignore[union-attr]
    except json.JSONDecodeError as error:
        raise UsageError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
    except RecursionError:
        raise UsageError("it is nested too deeply") from None
    if len(values) == 1 and isinstance(values[0], dict) and not is_lines:
        lists = {
            key: item
            for key, item in values[0].items()
            if isinstance(item, list) and item and isinstance(item[0], dict)
        }
        if len(lists) > 1:
            raise UsageError(f"it holds several lists of rows ({', '.join(lists)}); keep one in a file")
        values = list(lists.values()) or _by_column(values[0])
    records = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    if not records or not all(isinstance(record, dict) for record in records):
        raise UsageError("it should hold a list of objects, or one object on each line")
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [key.strip() for key in keys], ([cell_text(record.get(key)) for key in keys] for record in records)


def _by_column(whole: dict[str, Any]) -> list[dict[str, Any]]:
    """The rows of an object that has a list for each column, or a map from row numbers, as pandas writes."""
    columns = [
        list(item.values()) if isinstance(item, dict) and all(map(str.isdigit, item)) else item
        for item in whole.values()
    ]
    if not any(isinstance(item, dict | list) for item in columns):
        return [whole]
    if not all(isinstance(item, list) for item in columns) or len(set(map(len, columns))) > 1:
        return []
    return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
