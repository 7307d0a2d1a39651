"""Describe and verify a checkpoint or a run."""

import argparse
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpt_static.config.options import add_flags, from_values, option
from gpt_static.errors import InputError


@dataclass(frozen=True)
class InspectConfig:
    """Inspection."""

    json: bool = option(False, help="Print one JSON object.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", type=Path)
    add_flags(parser, InspectConfig)


def run(flags: dict[str, Any]) -> None:
    path = flags.pop("path")
    config = from_values(InspectConfig, flags)
    facts = _describe(path)
    print(json.dumps(facts) if config.json else "\n".join(_lines(facts)))
    if facts["problems"]:
        raise InputError(facts["problems"][0])


def _describe(path: Path) -> dict[str, Any]:
    from gpt_static.inspection.checkpoint import describe_checkpoint
    from gpt_static.inspection.run import describe_run, is_run

    if not path.exists():
        raise InputError(f"{path} does not exist.")
    return describe_run(path) if is_run(path) else describe_checkpoint(path)


def _lines(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for key, value in facts.items():
        label = f"{indent}{key}:"
        if isinstance(value, Mapping):
            yield label
            yield from _lines(value, indent + "  ")
        elif isinstance(value, list) and any(isinstance(item, str) for item in value):
            yield label
            yield from (f"{indent}  {item}" for item in value)
        elif isinstance(value, list):
            yield f"{label} {', '.join(map(str, value)) or 'none'}"
        else:
            yield f"{label} {format(value, {int: ',', float: '.6g'}.get(type(value), ''))}"
