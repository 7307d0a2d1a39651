"""The commands, as functions. Each takes its command's flags as keyword arguments."""

from typing import Any

from gpt_static.config.options import from_values


def prepare(**flags: Any) -> None:
    """Turn text into token files, as `gpt-static prepare` does."""
    from gpt_static.config.prepare import PrepareConfig
    from gpt_static.data.prepare import prepare

    prepare(from_values(PrepareConfig, flags))


def pretrain(**flags: Any) -> None:
    """Train, as `gpt-static train` does. Results are in `output_dir`."""
    from gpt_static.config.train import train_config
    from gpt_static.train.start import train

    train(train_config(flags))
