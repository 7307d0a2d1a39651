"""Convert a checkpoint between our format, PaddleNLP's and Hugging Face's."""

import argparse
import signal
from typing import Any

from gpt_static.config.convert import ConvertConfig
from gpt_static.config.options import add_flags, from_values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, ConvertConfig)


def run(flags: dict[str, Any]) -> None:
    from gpt_static.interchange.conversion import convert

    config = from_values(ConvertConfig, flags)
    # Unwind as on Ctrl-C, which removes the unfinished folder.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        result = convert(config)
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"Wrote {result.parameters:,} parameters from {result.source} to {result.folder}, as {config.to}.")
    for note in result.notes:
        print(note)
