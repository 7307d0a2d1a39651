"""The text of a file, whatever encoding and line ends it was saved with."""

import codecs
import io
import re
from collections.abc import Generator, Iterator
from pathlib import Path

from gpt_static.errors import InputError
from gpt_static.prepare.blank_runs import with_blank_limit
from gpt_static.prepare.containers import Member, open_file

MAX_DOCUMENT_CHARACTERS = 1 << 30
# A line, an item of a JSON array or a row of a table.
MAX_RECORD_CHARACTERS = 1 << 28

# Only a mark or --encoding decides, as a library's wrong guess is silent: charset_normalizer reads cp1252's "très" as
# "trčs". UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_BLOCK_BYTES = 1 << 16


def read_lines(path: Path, encoding: str) -> Generator[str, None, None]:
    """Yield the lines of a file, which may be compressed."""
    with open_file(path) as member:
        yield from lines_of(with_blank_limit(member), encoding)


def beginning_of(member: Member, encoding: str) -> str:
    """The first few thousand characters, which stay unread."""
    return member.head.decode(_choose_encoding(member, encoding), "ignore").removeprefix("\ufeff")


def lines_of(member: Member, encoding: str, verbatim: bool = False) -> Iterator[str]:
    """Yield lines that end in "\\n" and have no byte-order mark, unless `verbatim`. A mark overrules `encoding`."""
    encoding = _choose_encoding(member, encoding)
    text = io.TextIOWrapper(member.stream, encoding, newline="" if verbatim else None)
    count = 0
    try:
        while line := text.readline(MAX_RECORD_CHARACTERS + 1):
            count += 1
            if len(line) > MAX_RECORD_CHARACTERS:
                raise InputError(f"{member.name}, line {count}: over {MAX_RECORD_CHARACTERS:,} characters. Split it.")
            # Files that were joined keep a mark at each seam.
            yield line if verbatim else line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise _undecodable(member, encoding, count, error) from None


def lines_for_json(member: Member, encoding: str) -> Iterator[str | bytes]:
    """As `lines_of`, but UTF-8 stays undecoded: a JSON parser wants the bytes, and decoding is most of the cost.

    Whoever cannot parse such a line passes it to `decoded`.
    """
    encoding = _choose_encoding(member, encoding)
    if codecs.lookup(encoding).name != "utf-8" or re.search(rb"\r[^\n]", member.head):
        yield from lines_of(member, encoding)
        return
    for number, line in enumerate(iter(lambda: member.stream.readline(MAX_RECORD_CHARACTERS + 1), b""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise InputError(f"{member.name}, line {number}: over {MAX_RECORD_CHARACTERS:,} bytes. Split it.")
        yield line


def decoded(line: str | bytes, member: Member, number: int) -> list[str]:
    """The lines that one of `lines_for_json` holds: more than one, if lone carriage returns part them."""
    if isinstance(line, str):
        return [line]
    try:
        return [part.decode().removeprefix("\ufeff") for part in line.splitlines()]
    except UnicodeError as error:
        raise _undecodable(member, "utf-8", number - 1, error) from None


def blocks_of(member: Member, encoding: str) -> Iterator[str]:
    """Yield the same text as `lines_of` in pieces of bounded size, however long or short the lines are."""
    encoding = _choose_encoding(member, encoding)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    count, begins_line, ended = 0, True, False
    while not ended:
        content = member.stream.read(_BLOCK_BYTES)
        ended = not content
        try:
            block = decoder.decode(content, ended)
        except UnicodeError as error:
            raise _undecodable(member, encoding, count, error) from None
        if block:
            count += block.count("\n")
            yield (block.removeprefix("\ufeff") if begins_line else block).replace("\n\ufeff", "\n")
            begins_line = block.endswith("\n")


def _undecodable(member: Member, encoding: str, lines_read: int, error: UnicodeError) -> InputError:
    if isinstance(error, UnicodeDecodeError):  # The decoder works on blocks, and so runs ahead of the lines.
        lines_read += error.object[: error.start].decode(encoding, "ignore").count("\n")
    return InputError(
        f"{member.name}, line {lines_read + 1}: not valid {encoding}. Name the file's encoding, as in "
        "--encoding gb18030 or --encoding cp1252, or save it as UTF-8."
    )


def _choose_encoding(member: Member, default: str) -> str:
    head = member.head
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # NUL is valid UTF-8, so UTF-16 without a mark would otherwise pass for text. A stray NUL is let through.
    if head.decode(default, "ignore").count("\0") > 2 + len(head) // 100:
        raise InputError(
            f"{member.name} is full of NUL bytes, so it is not {default} text. "
            "If it is UTF-16, pass --encoding utf-16-le; if it is not text, leave it out."
        )
    return default
