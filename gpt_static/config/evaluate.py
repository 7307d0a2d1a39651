"""The flags of `gpt-static evaluate`."""

from dataclasses import dataclass, field
from typing import Literal

from gpt_static.config.generate import MODEL_HELP, LoadingOptions
from gpt_static.config.options import option
from gpt_static.errors import InputError


@dataclass(frozen=True)
class EvaluateConfig:
    """Evaluating a model."""

    name_or_path: str = option(positional="MODEL", help=MODEL_HELP)
    text: str | None = option(None, help="Score a file of plain text or JSON Lines.")
    input_dir: str | None = option(None, help="Score a token dataset: its folder or its prefix.")
    last_word: str | None = option(None, help="Score the last word of each line's passage, as LAMBADA does.")
    max_seq_len: int | None = option(None, at_least=1, help="The window's length. By default, the model's positions.")
    stride: int | None = option(None, at_least=1, help="How far the window moves. By default, half its length.")
    max_tokens: int | None = option(None, at_least=1, help="Stop after scoring this many tokens.")
    data_format: Literal["auto", "JSON", "text"] = option(
        "auto", help="JSON Lines or plain text; auto goes by the file's extension and first line."
    )
    json_key: str = option("text", help="The key that holds the text in each line of JSON.")
    encoding: str = option("utf-8", help="The encoding of a file that has no byte-order mark, such as gbk.")
    allow_tokenizer_mismatch: bool = option(
        False, help="Only warn if the tokenizer of --input_dir, or --tokenizer, gives other ids than the model's."
    )
    json: bool = option(False, help="Print the result as one JSON object.")
    model: LoadingOptions = field(default_factory=LoadingOptions)

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.text, self.input_dir, self.last_word)) != 1:
            raise InputError("Name what to score with exactly one of --text, --input_dir and --last_word.")
        if self.allow_tokenizer_mismatch and self.input_dir is None and self.model.tokenizer is None:
            raise InputError("--allow_tokenizer_mismatch has no meaning without --input_dir or --tokenizer. Drop it.")
        unused = {"last_word": ("stride", "max_tokens"), "input_dir": ("data_format", "json_key", "encoding")}
        for source, names in unused.items():
            for name in names:
                if getattr(self, source) is not None and getattr(self, name) != getattr(EvaluateConfig, name):
                    raise InputError(f"--{name} has no meaning with --{source}. Drop it.")
