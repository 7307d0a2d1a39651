"""The flags of `gpt-static prepare`."""

import io
import os
from dataclasses import dataclass
from typing import Literal

from gpt_static.config.options import option
from gpt_static.errors import InputError


@dataclass(frozen=True)
class PrepareConfig:
    """Preparing text."""

    input_path: tuple[str, ...] = option(help="JSON Lines or plain text files, read in the order given.")
    output_prefix: str = option(help="X, to write X_ids.npy and X_idx.npz.")
    model_name: str = option(help="The tokenizer: `bytes`, a preset, a hub name, a tokenizer.json or its folder.")
    tokenizer_name: Literal["AutoTokenizer", "GPTTokenizer"] = option(
        "AutoTokenizer", help="PaddleNLP's tokenizer class. GPTTokenizer insists that end-of-text is <|endoftext|>."
    )
    data_format: Literal["auto", "JSON", "text"] = option(
        "auto", help="JSON Lines or plain text; auto goes by each file's extension and first line."
    )
    json_key: str = option("text", help="The key that holds the text in each line of JSON.")
    doc_separator: Literal["file", "line", "blank"] = option(
        "file", help="What ends a document in plain text: the file's end, each line, or a blank line."
    )
    encoding: str = option("utf-8", help="The encoding of files that have no byte-order mark, such as gbk.")
    append_eos: bool = option(False, help="End each document with the end-of-text token.")
    split_sentences: bool = option(False, help="Store each line of a document as a sentence, without its line break.")
    max_doc_num: int | None = option(None, at_least=1, help="Stop after this many documents.")
    data_impl: Literal["npy"] = option(
        "npy", help="The format to write. PaddleNLP's mmap and lazy are not written yet."
    )
    workers: int | None = option(None, at_least=1, help="The most threads to tokenize on. Default: every core.")
    log_interval: int = option(10000, at_least=1, help="Documents between lines of progress, when not on a terminal.")
    overwrite: bool = option(False, help="Replace the dataset at --output_prefix if there is one.")

    def __post_init__(self) -> None:
        if os.path.basename(self.output_prefix) in ("", ".", ".."):
            example = os.path.join(self.output_prefix, "corpus")
            raise InputError(f"--output_prefix {self.output_prefix!r} must end in a file's name, as {example} does.")
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is unknown. Try utf-8, gb18030 or cp1252.") from None
