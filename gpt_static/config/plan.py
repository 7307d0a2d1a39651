"""The flags of `gpt-static plan`."""

from dataclasses import dataclass
from typing import Literal

from gpt_static.config.options import option, plugins_option
from gpt_static.errors import InputError


@dataclass(frozen=True)
class PlanConfig:
    """Planning."""

    model_name_or_path: str = option(help="As in training.")
    devices: int = option(at_least=1, below=2**16, help="How many GPUs or CPU workers the run will have.")
    memory_gb: float = option(above=0, below=1e9, help="The memory of each, in units of 10^9 bytes.")
    global_batch_size: int | None = option(
        None, at_least=1, below=2**24, help="Samples in one update. By default, 8 or --micro_batch_size a device."
    )
    micro_batch_size: int | Literal["auto"] = option(
        "auto", at_least=1, below=2**24, help="With `auto`, each layout gets its fastest size that fits."
    )
    max_seq_len: int | None = option(None, at_least=1, help="As in training.")
    hidden_dropout_prob: float | None = option(None, at_least=0, below=1, help="As in training.")
    attention_probs_dropout_prob: float | None = option(None, at_least=0, below=1, help="As in training.")
    device: Literal["cpu", "gpu"] | None = option(
        None, help="What to plan for; this machine need not have it. By default, a GPU if there is one."
    )
    use_amp: bool = option(False, help="As in training.")
    amp_level: Literal["O1", "O2"] | None = option(None, help="As in training.")
    amp_dtype: Literal["bfloat16", "float16"] | None = option(None, help="As in training.")
    optimizer: str | None = option(None, help="As in training.")
    top: int = option(10, at_least=1, help="How many layouts to list.")
    json: bool = option(False, help="Print one JSON object.")
    plugins: tuple[str, ...] = plugins_option()

    def __post_init__(self) -> None:
        if not self.use_amp and (self.amp_level or self.amp_dtype):
            raise InputError("--amp_level and --amp_dtype have no effect without --use_amp. Add it, or drop them.")
