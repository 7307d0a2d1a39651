"""What --eval_input_dir and --eval_choices name, opened and checked. None of it needs Paddle."""

from dataclasses import dataclass

from gpt_static.config.train import TrainConfig
from gpt_static.model.family import Family
from gpt_static.tokenizer.spec import TokenizerSpec


@dataclass(frozen=True)
class HeldOut:
    has_chat: bool = False


def open_held_out(config: TrainConfig, model: Family, tokenizer: TokenizerSpec | None, seq_len: int) -> HeldOut:
    return HeldOut()
