"""Finding the header of a CSV or TSV file, which also tells what parts its cells."""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise

from gpt_static.errors import InputError, warn
from gpt_static.prepare.columns import no_column, plain_name

MAX_TITLE_ROWS = 20
_DELIMITERS = "\t;,|"
_DECLARATION = re.compile(r'"?sep=([\t!#-~])"?[\s,;]*', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """`line` is the number of its last line. A header of one column has no `delimiter`."""

    line: int
    cells: list[str]
    delimiter: str

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def count(self, keys: Sequence[str]) -> int:
        return len(set(map(plain_name, keys)).intersection(map(plain_name, self.cells)))


def find_header(lines: list[str], wanted: Sequence[str], name: str, quoted: bool) -> Row | None:
    """The first row among a file's first lines that names every wanted column. An empty file has none."""
    delimiters = _DELIMITERS if quoted else "\t"
    if lines and (declared := _DECLARATION.fullmatch(lines[0])):
        delimiters, lines = declared[1], ["\n", *lines[1:]]
    readings = {each: list(islice(_rows(lines, each, quoted), MAX_TITLE_ROWS + 1)) for each in delimiters}
    rows = [row for reading in readings.values() for row in reading]
    if not any(line.strip(f'{delimiters}" \r\n') for line in lines):
        return None
    if not rows:
        raise InputError(f"{name} has no header that can be read. Look for a quote that is not closed.")

    named = [row for row in rows if row.count(wanted) == len(wanted)]
    # What is one cell under only some delimiters is a piece of a wider row.
    headers = [row for row in named if len(row.cells) > 1 or sum(r.line == row.line for r in named) == len(readings)]
    if not headers:
        raise InputError(_missing(rows, wanted, name))
    header, *others = sorted(headers, key=lambda row: (row.line, -len(row.cells)))
    above = [row for row in readings[header.delimiter] if row.line < header.line]
    for row in above:
        # pandas leaves the first column, its index, without a name.
        is_full = row.filled > 1 and row.filled + (not row.cells[0]) >= header.filled
        if is_full and len(row.cells) == len(header.cells):
            raise InputError(
                f"{_missing([row], wanted, name)} If line {header.line} is the header, remove those above."
            )
    for row in others:
        if header.filled == 1 and row.filled > 1 and header.line < row.line <= header.line + 3:
            raise InputError(
                f"{name}: line {header.line} and line {row.line} could each be the header. "
                f"Remove line {header.line} if it is a title, or put line {row.line} in quotes if it is text."
            )
    if above:
        warn(f"{name}: line {header.line} is the header, and what stands above it is left out.")
    return header if len(header.cells) > 1 else replace(header, delimiter="")


def _rows(lines: list[str], delimiter: str, quoted: bool) -> Iterator[Row]:
    """pyarrow cannot read these, as it needs every row to be as wide as the first."""
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, skipinitialspace=True
    )
    with suppress(csv.Error):  # A cell too long to be a name.
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(reader.line_num, cells, delimiter)


def _missing(rows: list[Row], wanted: Sequence[str], name: str) -> str:
    """Lists the likeliest header: the first row of several cells whose delimiter gives the next as many."""
    steady = [
        row
        for row, below in pairwise(rows)
        if row.filled > 1 and (row.delimiter, len(row.cells)) == (below.delimiter, len(below.cells))
    ]
    firsts = {row.delimiter: row for row in reversed(rows)}.values()
    first = min(firsts, key=lambda row: (-len(row.cells), row.line))
    likely = min(steady or [first], key=lambda row: (row.line, -len(row.cells)))
    key = next(key for key in wanted if not likely.count([key])) if likely.count(wanted) < len(wanted) else wanted[0]
    names = [cell for cell in likely.cells if cell.strip()]
    if any("\n" in cell or "\r" in cell for cell in first.cells):
        return f"{no_column(first.cells, key, name)} The header spans lines: look for a quote that is not closed."
    message = no_column(names, key, name)
    if likely.line != first.line:  # That may be a title, or the name of the only column.
        message += f" Those are the cells of line {likely.line}; line {first.line} has {first.cells[0][:60]!r}."
    return f"{message} A table needs a header."
