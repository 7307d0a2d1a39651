"""Refusing endless white space, which a small compressed file can hold and no other limit would ever meet."""

import io
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpt_static.errors import InputError
from gpt_static.prepare.containers import Member

MAX_BLANK_BYTES = 1 << 24
_BLOCK_BYTES = 1 << 16
_BLANK = b"\n\r \t\v\f\0"  # UTF-16 and UTF-32 pad the others with NUL.


def with_blank_limit(member: Member) -> Member:
    return replace(member, stream=io.BufferedReader(_BlockStream(_blocks(member)), _BLOCK_BYTES))


def _blocks(member: Member) -> Iterator[bytes]:
    """Blank blocks wait for the end of their run, so that a refusal does not wait for millions of empty lines."""
    blank: list[bytes] = []
    while block := member.stream.read(_BLOCK_BYTES):
        if block.lstrip(_BLANK):
            yield from blank
            blank.clear()
            yield block
            continue
        if len(blank) * _BLOCK_BYTES >= MAX_BLANK_BYTES:
            raise InputError(
                f"{member.name} holds over {MAX_BLANK_BYTES:,} bytes of white space in a row, which is the limit. "
                "Remove them, or leave the file out."
            )
        blank.append(block)
    yield from blank


class _BlockStream(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = blocks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(block))
        buffer[:count], self._rest = block[:count], block[count:]
        return count
