"""Pretrain a model on token files, or go on from the newest checkpoint."""

import argparse
from typing import Any

from gpt_static.config.options import add_flags
from gpt_static.config.train import TrainConfig, train_config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainConfig)


def run(flags: dict[str, Any]) -> None:
    from gpt_static.train.start import train

    train(train_config(flags))
