"""The lines of a text file, whatever encoding and line ends it was saved with."""

import codecs
import io
from collections.abc import Generator
from pathlib import Path

from gpt_static.errors import InputError

MAX_DOCUMENT_CHARACTERS = 1 << 30

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTAINERS = (
    (b"\x1f\x8b", "gzip"),
    (b"\x28\xb5\x2f\xfd", "zstd"),
    (b"\xfd7zXZ", "xz"),
    (b"PK\x03\x04", "zip"),
    (b"PAR1\x15", "Parquet"),
)
_HEAD_BYTES = 4096


def read_lines(path: Path, encoding: str) -> Generator[str, None, None]:
    """Yield lines whose ends are all "\\n". A byte-order mark overrules `encoding`."""
    count = 0
    try:
        with path.open("rb") as stream:
            encoding = _choose_encoding(stream.peek(_HEAD_BYTES)[:_HEAD_BYTES], encoding, path)
            text = io.TextIOWrapper(stream, encoding)
            while line := text.readline(MAX_DOCUMENT_CHARACTERS + 1):
                count += 1
                if len(line) > MAX_DOCUMENT_CHARACTERS:
                    raise InputError(f"{path}, line {count}: over {MAX_DOCUMENT_CHARACTERS:,} characters. Split it.")
                # Files that were joined keep a mark at each seam.
                yield line.removeprefix("\ufeff")
    except OSError as error:
        raise InputError(f"Cannot read --input_path {path}: {error.strerror}.") from None
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):  # The decoder works on blocks, and so runs ahead of the lines.
            count += error.object[: error.start].decode(encoding, "ignore").count("\n")
        raise InputError(
            f"{path}, line {count + 1}: not valid {encoding}. Name the file's encoding, as in --encoding gb18030 or "
            "--encoding cp1252, or save it as UTF-8."
        ) from None


def _choose_encoding(head: bytes, default: str, path: Path) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for magic, name in _CONTAINERS:
        if head.startswith(magic):
            raise InputError(f"{path} is a {name} file. Unpack it to JSON Lines or plain text first.")
    # NUL is valid UTF-8, so UTF-16 without a mark would otherwise pass for text. A stray NUL is let through.
    if head.decode(default, "ignore").count("\0") > 2 + len(head) // 100:
        raise InputError(
            f"{path} is full of NUL bytes, so it is not {default} text. If it is UTF-16, pass --encoding utf-16-le."
        )
    return default
