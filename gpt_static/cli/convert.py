"""Convert a checkpoint between our format, PaddleNLP's and Hugging Face's."""

import argparse
import signal
from typing import Any

from gpt_static.config.convert import ConvertConfig
from gpt_static.config.options import from_values, own_options

_POSITIONAL = {"source": "SRC", "destination": "DST"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for flag in own_options(ConvertConfig):
        if flag.name in _POSITIONAL:
            parser.add_argument(flag.name, metavar=_POSITIONAL[flag.name], help=flag.help)
            continue
        extra: dict[str, Any] = {"nargs": "?", "const": "true"} if flag.kind is bool else {}
        parser.add_argument(
            f"--{flag.name}",
            default=argparse.SUPPRESS,
            metavar="|".join(flag.choices) or flag.kind.__name__.upper(),
            help=flag.help + ("" if flag.default is None else f" Default: {flag.default}."),
            **extra,
        )


def run(flags: dict[str, Any]) -> None:
    from gpt_static.convert.conversion import convert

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
