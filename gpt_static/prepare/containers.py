"""Compressed files and tar archives, told by their content and read as streams. Nothing is unpacked to disk."""

import bz2
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Self

from backports import zstd

from gpt_static.errors import InputError
from gpt_static.prepare.listing import is_data

MAX_LAYERS = 4
_BUFFER_BYTES = 1 << 16
# The library's default refuses what `zstd --long=31` writes.
_ZSTD_WINDOW_BITS = 31


@dataclass(frozen=True)
class Member:
    """The plain bytes of a file. `name` is for messages; `layers` counts the containers around it."""

    name: str
    stream: "io.BufferedReader[Any]"
    layers: int = 0

    @property
    def head(self) -> bytes:
        return self.stream.peek(4096)[:4096]

    @property
    def is_tar(self) -> bool:
        return self.head[257:263] == b"ustar\0" or self.head[257:265] == b"ustar  \0"


@contextmanager
def open_file(path: Path) -> Iterator[Member]:
    with _reading(str(path)), path.open("rb", _BUFFER_BYTES) as stream:
        assert isinstance(stream, io.BufferedReader)
        yield _decompressed(Member(str(path), stream))


def files_in(member: Member) -> Iterator[Member]:
    """The data files of an archive, in stored order; anything else stands for itself."""
    if not member.is_tar:
        yield member
        return
    # Reading on past the end marker finds archives that were joined, and reaches the compression's checksum.
    with tarfile.open(fileobj=member.stream, mode="r|", ignore_zeros=True, tarinfo=_CheckedHeader) as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would grow with the archive.
            if entry.isdir() or not is_data(PurePosixPath(entry.name)):
                continue
            name = f"{member.name}:{entry.name}"
            if not entry.isfile():
                raise InputError(f"{name} is a link or a device. Pack it with tar --dereference --hard-dereference.")
            yield from files_in(_decompressed(_inside(member, name, archive.extractfile(entry))))


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, tarfile.TarError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        raise InputError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def _inside(outer: Member, name: str, stream: Any) -> Member:
    if outer.layers == MAX_LAYERS:
        raise InputError(f"{name} is inside more than {MAX_LAYERS} layers of compression and archives. Unpack it.")
    return Member(name, _ForwardReader(stream, _BUFFER_BYTES), outer.layers + 1)


def _decompressed(member: Member) -> Member:
    head, stream = member.head, member.stream
    plain: io.IOBase
    if head.startswith(b"\x1f\x8b"):
        plain = gzip.GzipFile(fileobj=stream, mode="rb")
    elif head.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):  # pzstd begins with a skippable frame.
        plain = zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_BITS})
    elif head.startswith(b"\xfd7zXZ\0"):
        plain = lzma.LZMAFile(stream)  # noqa: SIM115
    elif head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        plain = bz2.BZ2File(stream)
    elif head.startswith(b"PK\x03\x04"):
        raise InputError(f"{member.name} is a zip file. Unpack it, and name the folder.")
    else:
        return member
    return _decompressed(_inside(member, member.name, plain))


class _ForwardReader(io.BufferedReader):
    """A file in a streamed archive raises when asked whether it can seek."""

    def seekable(self) -> bool:
        return False


class _CheckedHeader(tarfile.TarInfo):
    """The library takes a broken header for the archive's end, which would lose files silently."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ in ("EOFHeaderError", "EmptyHeaderError"):
                raise
            raise tarfile.ReadError(str(error)) from None
