"""Paddle's pickles of arrays, a tensor at a time.

The reader interprets the opcodes of arrays and plain containers, and no others. It imports and calls nothing that a
file names, and only notes where each array's bytes lie.
"""

import io
import math
import pickle
import pickletools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt_static.checkpoint.dtypes import STORAGE, narrowed
from gpt_static.errors import InputError
from gpt_static.interchange.files.safetensors_file import Bands
from gpt_static.interchange.files.stored import Span, Stored

_DTYPES = {"f4": "float32", "f2": "float16", "u2": "bfloat16", "f8": "float64"}
_CALLABLES = {
    "numpy.core.multiarray._reconstruct": "array",
    "numpy._core.multiarray._reconstruct": "array",
    "numpy.core.multiarray.scalar": "scalar",
    "numpy._core.multiarray.scalar": "scalar",
    "numpy.ndarray": "class",
    "numpy.dtype": "dtype",
    "collections.OrderedDict": "dict",
    "_codecs.encode": "bytes",
}
# Opcodes that are followed by a length of this many bytes, and then by that much content.
_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8}
_TEXT = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4, "BINUNICODE8": 8}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LONGEST_NAME = 1024
_MOST_OPCODES = 2_000_000  # An array takes about 30.


@dataclass(frozen=True)
class _Text:
    """A name or, under protocol 2, an array's bytes."""

    span: Span
    value: str | None


@dataclass
class _Object:
    """What a call would have made."""

    kind: str
    arguments: Any = None
    state: Any = None


def _text(item: Any) -> str:
    if not isinstance(item, _Text) or item.value is None:
        raise ValueError("a name is not text")
    return item.value


class _Unpickler:
    def __init__(self, path: Path, stream: Any, size: int) -> None:
        self._path, self._stream, self._size = path, stream, size
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def load(self) -> Any:
        opcodes = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
        for _ in range(_MOST_OPCODES):
            opcode = opcodes.get(self._stream.read(1))
            if opcode is None:
                raise ValueError(f"there is no pickle opcode at byte {self._stream.tell()}")
            if opcode.name == "STOP":
                return self._stack.pop()
            if opcode.name in _BYTES or opcode.name in _TEXT:
                self._stack.append(self._content(opcode.name))
            elif opcode.name == "GLOBAL":
                module, name = (self._stream.readline(_LONGEST_NAME).decode().strip() for _ in range(2))
                self._stack.append(self._callable(module, name))
            elif opcode.arg is None:
                self._apply(opcode.name, None)
            elif opcode.arg.n > 0 or opcode.name == "LONG1":
                self._apply(opcode.name, opcode.arg.reader(self._stream))
            else:
                raise self._refusal(f"the opcode {opcode.name}")
        raise ValueError(f"it holds far more opcodes than any model (the limit is {_MOST_OPCODES:,})")

    def _content(self, opcode: str) -> Span | _Text:
        length = int.from_bytes(self._stream.read((_BYTES | _TEXT)[opcode]), "little")
        span = Span(self._path, self._stream.tell(), length, as_text=opcode in _TEXT)
        if span.offset + length > self._size:
            raise ValueError("it ends too early")
        value = self._stream.read(length).decode() if span.as_text and length <= _LONGEST_NAME else None
        self._stream.seek(span.offset + length)
        return _Text(span, value) if span.as_text else span

    def _apply(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PROTO" | "FRAME":
                pass
            case "BININT" | "BININT1" | "BININT2" | "LONG1" | "BINFLOAT":
                stack.append(argument)
            case _ if opcode in _CONSTANTS:
                stack.append(_CONSTANTS[opcode])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_LIST":
                stack.append([])
            case "MARK":
                self._marks.append(len(stack))
            case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._take(int(opcode[5:]) if opcode[5:] else None)))
            case "APPEND" | "APPENDS":
                items = self._take(1 if opcode == "APPEND" else None)
                stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(2 if opcode == "SETITEM" else None)
                stack[-1].update(zip(map(_text, items[::2]), items[1::2], strict=True))
            case "STACK_GLOBAL":
                stack.append(self._callable(*map(_text, self._take(2))))
            case "REDUCE":
                function, arguments = self._take(2)
                stack.append({} if function.kind == "dict" and not arguments else _Object(function.kind, arguments))
            case "BUILD":
                target, target.state = self._take(2)
                stack.append(target)
            case _:
                raise self._refusal(f"the opcode {opcode}")

    def _take(self, count: int | None) -> list[Any]:
        """Pop `count` items, or with None, those since the last mark."""
        first = self._marks.pop() if count is None else len(self._stack) - count
        if first < 0:
            raise ValueError("an opcode lacks its operands")
        items = self._stack[first:]
        del self._stack[first:]
        return items

    def _callable(self, module: str, name: str) -> _Object:
        if f"{module}.{name}" not in _CALLABLES:
            raise self._refusal(repr(f"{module}.{name}"))
        return _Object(_CALLABLES[f"{module}.{name}"])

    def _refusal(self, what: str) -> InputError:
        return InputError(f"{self._path} uses {what}, but may hold only arrays and plain containers. Nothing was run.")


def _stored(name: str, array: _Object) -> Stored:
    _, shape, dtype, column_major, content = array.state
    span = content if isinstance(content, Span) else content.arguments[0].span
    code = _text(dtype.arguments[0])
    kind = f"big-endian {code}" if _text(dtype.state[1]) == ">" else _DTYPES.get(code, code)
    return Stored(name, kind, tuple(shape), span, bool(column_major))


def read_pickle(path: Path) -> dict[str, Stored]:
    """The arrays of a pickled dict. Its other entries, such as Paddle's table of names, are passed over."""
    try:
        with path.open("rb") as stream:
            content = _Unpickler(path, stream, path.stat().st_size).load()
        if "UnpackBigParamInfor@@" in content:
            raise InputError(f"{path} holds tensors in slices. Save it again with paddle.save(..., protocol=4).")
        # Paddle saves a tensor that is not part of a state dict as (name, array).
        items = {name: item[-1] if isinstance(item, tuple) and item else item for name, item in content.items()}
        arrays = {name: item for name, item in items.items() if isinstance(item, _Object) and item.kind == "array"}
        return {name: _stored(name, array) for name, array in arrays.items()}
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise InputError(f"{path} is missing, cut off or damaged: {error}. Copy it again.") from None


def _literal(value: object) -> bytes:
    """The opcodes that push a plain value."""
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, protocol=3)
    pickler.fast = True  # No memo, whose numbers would clash between literals.
    pickler.dump(value)
    return stream.getvalue()[2:-1]


def write_pickle(path: Path, shapes: Mapping[str, tuple[int, ...]], values: Bands, dtype: str = "float32") -> None:
    """A dict of arrays, under the module name that both NumPy 1 and 2 load."""
    storage = np.dtype(STORAGE[dtype])
    empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n" + _literal((0,)) + _literal(b"b")
    empty += pickle.TUPLE3 + pickle.REDUCE
    with path.open("wb") as stream:
        stream.write(pickle.PROTO + b"\x04" + pickle.EMPTY_DICT)
        for name, shape in shapes.items():
            stream.write(_literal(name) + empty + pickle.MARK)
            stream.writelines(map(_literal, (1, shape, storage, False)))
            stream.write(pickle.BINBYTES8 + (storage.itemsize * math.prod(shape)).to_bytes(8, "little"))
            for band in values(name):
                stream.write(narrowed(band, dtype, name).data)
            stream.write(pickle.TUPLE + pickle.BUILD + pickle.SETITEM)
        stream.write(pickle.STOP)
