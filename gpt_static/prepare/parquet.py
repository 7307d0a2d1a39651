"""Some columns of a Parquet file, as records."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Any

from gpt_static.errors import InputError
from gpt_static.prepare.containers import Member

_BATCH_ROWS = 256


def parquet_records(member: Member, *wanted: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each record, after the number of its row. It holds those of the wanted columns that the file has."""
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        stream: IO[bytes] = member.stream
        if member.layers:  # The table of contents is at the end, and these streams cannot go back.
            stream = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(member.stream, stream)
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            names = file.schema_arrow.names
            if not (columns := [name for name in names if name in wanted]):
                raise InputError(
                    f"{member.name} has no column {wanted[0]!r} among {str(names)[:200]}. Name it with --json_key."
                )
            batches = file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise InputError(f"{member.name} is not valid Parquet ({error}). Copy or download it again.") from None
