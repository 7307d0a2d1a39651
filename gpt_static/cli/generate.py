"""Continue a prompt with a trained model."""

import argparse
from dataclasses import asdict
from typing import Any

from gpt_static.config.generate import MODEL_HELP, GenerateConfig
from gpt_static.config.options import add_flags, from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name_or_path", metavar="MODEL", help=MODEL_HELP)
    add_flags(parser, GenerateConfig)


def run(flags: dict[str, Any]) -> None:
    from gpt_static.inference.model import load

    name_or_path = flags.pop("name_or_path")
    config = from_values(GenerateConfig, flags)
    model = load(name_or_path, tokenizer=config.model.tokenizer, device=config.model.device)
    prompt = config.prompt or ""
    pieces = model.stream(prompt, **asdict(config.sampling))
    print(prompt, end="", flush=True)
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print()
