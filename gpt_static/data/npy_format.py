"""PaddleNLP's pair of token files: X_ids.npy holds the ids, X_idx.npz their lengths and our metadata."""

import tokenize
import zipfile
import zlib
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from gpt_static.data.metadata import KEY, Metadata
from gpt_static.data.store import Ids, TokenStore
from gpt_static.data.tokenizer_spec import TokenizerSpec
from gpt_static.errors import InputError
from gpt_static.files import atomic_file

SUFFIXES = ("_ids.npy", "_idx.npz")
_FIX = "Copy both files again, or prepare the text again."


def paths_of(prefix: str) -> tuple[Path, Path]:
    return Path(prefix + SUFFIXES[0]), Path(prefix + SUFFIXES[1])


def read(prefix: str) -> tuple[TokenStore, Metadata | None]:
    """Map the ids, and check that the two files agree."""
    ids_path, index_path = paths_of(prefix)
    with _reading(ids_path):
        ids = np.lib.format.open_memmap(ids_path, mode="r")
    with _reading(index_path), index_path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as archive:
        arrays = {name: np.asarray(archive[name]) for name in archive if name.startswith(("lens", "docs", KEY))}
    _check_integers(ids, f"{ids_path}")
    if "lens" not in arrays:
        raise InputError(f"{index_path} has no array 'lens', so it is not a token index. {_FIX}")
    bounds = _document_bounds(arrays["lens"], arrays.get("docs"), index_path)
    if bounds[-1] != len(ids):
        raise InputError(
            f"The lengths in {index_path} add up to {bounds[-1]:,} tokens, but {ids_path} holds {len(ids):,}. {_FIX}"
        )
    pieces = {name: content.tobytes() for name, content in arrays.items() if name.startswith(KEY)}
    return TokenStore(ids, bounds), Metadata.from_pieces(pieces, str(index_path)) if pieces else None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing: a dataset is X_ids.npy with X_idx.npz beside it. {_FIX}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (ValueError, EOFError, RuntimeError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as e:
        raise InputError(f"{path} is damaged or cut short ({e}). {_FIX}") from None


def _check_integers(values: NDArray[Any], source: str) -> None:
    if values.ndim != 1 or values.dtype.kind not in "iu" or not values.dtype.isnative:
        raise InputError(
            f"{source} must be a flat array of little-endian integers, but is {values.dtype} of shape {values.shape}. "
            "Prepare the text again."
        )


def _document_bounds(lens: Ids, docs: Ids | None, path: Path) -> NDArray[np.int64]:
    """Token offsets [documents + 1], from tokens per sentence and the running count of sentences per document."""
    _check_integers(lens, f"'lens' in {path}")
    bounds = np.zeros(len(lens) + 1, np.int64)
    np.cumsum(lens, dtype=np.int64, out=bounds[1:])
    if (bounds[1:] < bounds[:-1]).any():
        raise InputError(f"'lens' in {path} holds a negative length. {_FIX}")
    if docs is None:
        return bounds
    _check_integers(docs, f"'docs' in {path}")
    if len(docs) == 0 or docs[0] != 0 or docs[-1] != len(lens) or (docs[1:] < docs[:-1]).any():
        raise InputError(f"'docs' in {path} must rise from 0 to the number of lengths, {len(lens):,}. {_FIX}")
    return bounds[docs]


def write(prefix: str, documents: Iterable[Sequence[Ids]], tokenizer: TokenizerSpec) -> None:
    """Stream documents, each a list of sentences, to disk. Existing files stay until both new ones are complete."""
    ids_path, index_path = paths_of(prefix)
    dtype = np.dtype("<u2" if tokenizer.vocab_size < 65535 else "<i4")
    lens, docs = array("i"), array("q", [0])
    with atomic_file(index_path) as index_file, atomic_file(ids_path) as ids_file:
        _write_header(ids_file, dtype, 0)
        header_size = ids_file.tell()
        for sentences in documents:
            for sentence in sentences:
                ids_file.write(sentence.astype(dtype).data)
                lens.append(len(sentence))
            docs.append(len(lens))
        arrays: dict[str, Any] = {"lens": np.asarray(lens), "docs": np.asarray(docs)}
        bounds = _document_bounds(arrays["lens"], arrays["docs"], index_path)
        # NumPy pads the header so that a longer shape fits in the same space.
        _write_header(ids_file, dtype, int(bounds[-1]))
        largest_id = _largest_id(ids_file, dtype)
        store = TokenStore(np.memmap(ids_file, dtype, "r", header_size), bounds)
        pieces = Metadata(tokenizer, largest_id, store.fingerprint()).to_pieces()
        arrays |= {name: np.frombuffer(piece, np.uint8) for name, piece in pieces.items()}
        np.savez(index_file, **arrays)
        index_file.flush()


def _write_header(stream: IO[bytes], dtype: np.dtype[Any], tokens: int) -> None:
    stream.seek(0)
    np.lib.format.write_array_header_1_0(stream, {"descr": dtype.str, "fortran_order": False, "shape": (tokens,)})
    stream.flush()


def _largest_id(stream: IO[bytes], dtype: np.dtype[Any]) -> int:
    """One pass over the file costs less than a NumPy call for each short document."""
    return max(int(np.frombuffer(block, dtype).max()) for block in iter(lambda: stream.read(1 << 20), b""))
