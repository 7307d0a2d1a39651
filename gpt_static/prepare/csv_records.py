"""Some columns of a CSV or TSV file, as records whose values are all text.

pyarrow parses the cells. It reads on through a quote that is never closed, drops misplaced quotes, knows no line
numbers and fails on a row longer than its block. So it gets whole rows, whose quotes have been checked.
"""

import io
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from gpt_static.errors import InputError
from gpt_static.prepare import text_file
from gpt_static.prepare.columns import find_columns
from gpt_static.prepare.containers import Member
from gpt_static.prepare.csv_header import Row, find_header
from gpt_static.prepare.json_records import Unreadable

MAX_HEADER_LINES = 1000
MAX_HEADER_CHARACTERS = 1 << 20
_BATCH_CHARACTERS = 1 << 20
_BATCH_ROWS = 4096
_QUOTES = re.compile('"+')
_QUOTE_FIX = (
    "Double each quote inside a quoted cell; if tabs part the cells and none is quoted, pass --data_format raw_TSV"
)

# A row's text, after the number of its first line.
_Numbered = tuple[int, str | Unreadable]


def csv_records(
    member: Member, encoding: str, wanted: Sequence[str], quoted: bool
) -> Iterator[tuple[int, dict[str, str] | Unreadable]]:
    """Each record, after the number of its first line. The file must have every wanted column."""
    lines = text_file.lines_of(member, encoding, verbatim=True)
    first, beyond = _first_lines(lines)
    header = find_header(first, wanted, member.name, quoted)
    if header is None:
        if any(line.strip() for line in chain(beyond, lines)):
            raise InputError(
                f"{member.name} has no header within {MAX_HEADER_LINES:,} lines and {MAX_HEADER_CHARACTERS:,} "
                "characters, which is the limit. Begin it with one, or name its format with --data_format."
            )
        return
    table = _Table(member.name, header, first[header.line - 1], wanted, quoted)
    for batch in _batches(table.rows(enumerate(chain(first[header.line :], beyond, lines), header.line + 1))):
        records = table.records([row for _, row in batch if isinstance(row, str)])
        for number, row in batch:
            yield number, next(records) if isinstance(row, str) else row


def _first_lines(lines: Iterator[str]) -> tuple[list[str], list[str]]:
    """Those that may hold the header, and the one that was read beyond them."""
    first: list[str] = []
    size = 0
    for line in lines:
        size += len(line)
        if len(first) == MAX_HEADER_LINES or size > MAX_HEADER_CHARACTERS:
            return first, [line]
        first.append(line if first else line.lstrip("\ufeff"))
    return first, []


def _batches(rows: Iterator[_Numbered]) -> Iterator[list[_Numbered]]:
    batch: list[_Numbered] = []
    size = 0
    try:
        for numbered in rows:
            batch.append(numbered)
            size += len(numbered[1]) if isinstance(numbered[1], str) else 0
            if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_ROWS:
                yield batch
                batch, size = [], 0
    except InputError:
        yield batch  # These may hold an earlier fault, or all that --max_doc_num asks for.
        raise
    yield batch


class _Table:
    """The rows below a header, written in the way that it is."""

    def __init__(self, name: str, header: Row, header_line: str, wanted: Sequence[str], quoted: bool) -> None:
        self._name, self._quoted = name, quoted
        self._delimiter, self._width = header.delimiter, len(header.cells)
        self._columns = find_columns(header.cells, wanted, name)
        self._header = header_line.rstrip("\r\n")
        self._line_end = header_line[len(self._header) :]
        mark = re.escape(header.delimiter)
        self._before_cell: tuple[str, ...] = (header.delimiter,) if mark else ()
        self._spaced_cell = None
        if quoted and mark and self._header.count(f"{header.delimiter} ") >= self._width - 1:  # As in `id, text`.
            self._before_cell += (f"{header.delimiter} ",)
            self._spaced_cell = re.compile(rf'((?:"[^"]*")+ *|[^{mark}]*)({mark}|\Z) ?')
        self._after_cell = re.compile(rf" *(?:[{mark}\r\n]|\Z)")
        self._empty_row = re.compile(rf"[\s{mark}]*" + rf'(?:""(?!")[\s{mark}]*)*' * quoted)

    def rows(self, lines: Iterator[tuple[int, str]]) -> Iterator[_Numbered]:
        """Without their line ends, and without the empty ones."""
        for number, line in lines:
            row = line.removeprefix("\ufeff")  # Files that were joined keep a mark and a header at each seam.
            is_open = self._quoted and self._ends_in_quotes(row, False)
            if is_open is None:
                yield number, Unreadable(f"text follows the quote that closes a cell. {_QUOTE_FIX}")
                continue
            row = self._completed(row, number, lines) if is_open else row.rstrip("\r\n")
            if not self._empty_row.fullmatch(row) and not (self._delimiter and row == self._header):
                yield number, self._spaced_cell.sub(r"\1\2", row) if self._spaced_cell else row

    def _ends_in_quotes(self, line: str, inside: bool) -> bool | None:
        """Whether a quoted cell is open after this line; None if text follows a closing quote."""
        if '"' not in line:
            return inside
        for run in _QUOTES.finditer(line):
            start, end = run.span()
            if not inside:
                if start and not line.endswith(self._before_cell, 0, start):
                    continue
                inside, start = True, start + 1
            if (end - start) % 2:
                if not self._after_cell.match(line, end):
                    return None
                inside = False
        return inside

    def _completed(self, beginning: str, number: int, lines: Iterator[tuple[int, str]]) -> str:
        """A row of several lines. A fault here cannot be skipped, as nothing tells where the next row begins."""
        text = io.StringIO(newline="")
        size = text.write(beginning)
        problem = "is never closed, so the file may be cut short"
        for last, line in lines:
            size += text.write(line)
            if size > text_file.MAX_RECORD_CHARACTERS:
                problem = f"is not closed within {text_file.MAX_RECORD_CHARACTERS:,} characters, which is the limit"
                break
            if (is_open := self._ends_in_quotes(line, True)) is None:
                problem = f"is not closed, or text follows its closing quote on line {last}"
                break
            if not is_open:
                row = text.getvalue().rstrip("\r\n")
                # Where the cells' line breaks are the file's own, an editor or a transfer has converted them all.
                if self._line_end != "\n" and row.count("\n") == row.count("\r\n"):
                    return row.replace("\r\n", "\n").replace(self._line_end, "\n")
                return row
        raise InputError(f"{self._name}, line {number}: a quote {problem}. Close it. {_QUOTE_FIX}.")

    def records(self, rows: list[str]) -> Iterator[dict[str, str] | Unreadable]:
        if not self._delimiter:  # Nothing parts cells, so a comma needs no quotes.
            for row in rows:
                is_quoted = self._quoted and row.startswith('"')
                yield dict.fromkeys(self._columns, row.rstrip(" ")[1:-1].replace('""', '"') if is_quoted else row)
            return
        widths: dict[int, int] = {}
        records = iter(self._parse(rows, widths))
        for number in range(1, len(rows) + 1):
            if number not in widths:
                yield next(records)
            elif widths[number] > self._width:
                fix = f"Put text that holds {self._delimiter!r} in quotes"
                yield Unreadable(f"{widths[number]} cells, but the header has {self._width}. {fix}")
            else:
                fix = "Complete the row if it is cut short, and put text that holds a line break in quotes"
                yield Unreadable(f"only {widths[number]} of the header's {self._width} cells. {fix}")

    def _parse(self, rows: list[str], widths: dict[int, int]) -> Any:
        """The records of the rows that are as wide as the header. `widths` gets the others', by their number."""
        import pyarrow.csv

        def note(row: Any) -> str:
            widths[row.number] = row.actual_columns
            return "skip"

        content = "\n".join([*rows, ""]).encode() or b"\n"
        names = list(map(str, range(self._width)))
        chosen = [names[place] for place in self._columns.values()]
        table = pyarrow.csv.read_csv(
            pyarrow.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char=self._quoted and '"',
                newlines_in_values=True,
                invalid_row_handler=note,
            ),
            pyarrow.csv.ConvertOptions(include_columns=chosen, column_types=dict.fromkeys(chosen, pyarrow.string())),
        )
        return table.rename_columns(list(self._columns)).to_pylist()
