"""The flags of `gpt-static convert`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from gpt_static.config.options import option, plugins_option
from gpt_static.errors import InputError


@dataclass(frozen=True)
class ConvertConfig:
    """Converting a checkpoint."""

    source: str = option(
        positional="SRC", help="A model's folder or weights file, a hub name, or PaddleNLP's name for its weights."
    )
    destination: Path = option(positional="DST", help="The folder to write.")  # noqa: RUF009
    to: Literal["native", "paddlenlp", "hf"] = option("native", help="The format to write.")
    tokenizer_name_or_path: str | None = option(None, help="The tokenizer to write. Default: the source's, if any.")
    weights_format: Literal["pdparams", "safetensors"] | None = option(
        None, help="The kind of weights file. Only --to paddlenlp has a choice, and its default is pdparams."
    )
    weights_only: bool = option(
        False, help="Leave out the optimizer's state and the run's progress, as the other formats do."
    )
    overwrite: bool = option(False, help="Replace the model at the destination if there is one.")
    plugins: tuple[str, ...] = plugins_option()
    allow_tokenizer_mismatch: bool = option(
        False, help="Only warn if --tokenizer_name_or_path gives other ids than the source's tokenizer."
    )

    def __post_init__(self) -> None:
        if self.allow_tokenizer_mismatch and self.tokenizer_name_or_path is None:
            raise InputError("--allow_tokenizer_mismatch has no meaning without --tokenizer_name_or_path. Drop it.")
        if self.weights_format == "pdparams" and self.to != "paddlenlp":
            raise InputError(f"--weights_format is pdparams, but --to {self.to} writes safetensors. Drop the flag.")
