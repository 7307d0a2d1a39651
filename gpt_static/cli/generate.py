"""Continue a prompt with a trained model."""

import argparse
from dataclasses import asdict
from typing import Any

from gpt_static.config.generate import GenerateConfig
from gpt_static.config.options import add_flags, from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, GenerateConfig)


def run(flags: dict[str, Any]) -> None:
    from gpt_static.inference.model import load

    config = from_values(GenerateConfig, flags)
    model = load(config.name_or_path, **asdict(config.model))
    prompt = config.prompt or ""
    pieces = model.stream(prompt, **asdict(config.sampling))
    print(prompt, end="", flush=True)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print()
