"""Prepare, train, evaluate, save and sample a small model, on text that comes with Python."""

import argparse
import json
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from gpt_static import api
from gpt_static.config.options import add_flags, from_values, option, plugins_option
from gpt_static.errors import InputError
from gpt_static.files import atomic_file

_MODEL = {
    "vocab_size": 257,
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


@dataclass(frozen=True)
class DemoConfig:
    """Demo."""

    output_dir: Path = option(Path("output/demo"), help="Where the text, token files and run go.")  # noqa: RUF009
    max_steps: int = option(800, at_least=1, help="The step at which training ends. Raise it to go on.")
    plugins: tuple[str, ...] = plugins_option()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, DemoConfig)


def run(flags: dict[str, Any]) -> None:
    config = from_values(DemoConfig, flags)
    folder = config.output_dir
    text, prefix = folder / "data" / "python_docs.jsonl", folder / "data" / "python_docs"
    _provide(text, "".join(json.dumps({"text": topic}) + "\n" for topic in dict.fromkeys(topics.values())))
    _provide(folder / "sizes" / "config.json", json.dumps(_MODEL, indent=1))
    if not prefix.with_name(f"{prefix.name}_idx.npz").exists():
        api.prepare(input_path=text, output_prefix=prefix, model_name="bytes", append_eos=True)
    print("Training a byte-level GPT on Python's language reference.\n")
    api.pretrain(
        model_name_or_path=folder / "sizes",
        input_dir=prefix,
        output_dir=folder,
        split="90,5,5",
        micro_batch_size=12,
        max_steps=config.max_steps,
        max_lr=2e-3,
        min_lr=2e-4,
        warmup_rate=0.05,
        adam_beta2=0.99,
        weight_decay=0.1,
        grad_clip=1.0,
        logging_freq=10,
        eval_freq=200,
        plugins=config.plugins,
    )
    _print_outcome(folder)
    _print_sample(folder, config.plugins)


def _provide(path: Path, content: str) -> None:
    """Write a file of the demo's, unless an earlier demo, or the user, has put one there."""
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create {path.parent}: {error.strerror}. Choose another --output_dir.") from None
        with atomic_file(path) as stream:
            stream.write(content.encode())


def _print_outcome(folder: Path) -> None:
    from gpt_static.train.report.metrics import METRICS, read_metrics

    losses = [record["loss"] for _, record in read_metrics(folder / METRICS) if record and record["split"] == "train"]
    print(f"\nThe training loss went from {losses[0]:.2f} to {losses[-1]:.2f} ({losses[-1] / losses[0] - 1:+.0%}).")
    print(f"The run is in {folder}. For its dashboard, run this and open http://127.0.0.1:8040")
    visualdl = Path(sys.executable).with_name("visualdl")
    command = [str(visualdl) if visualdl.exists() else "visualdl", "--logdir", str(folder / "train_log")]
    print("  " + shlex.join([*command, "--host", "127.0.0.1", "--disable-telemetry"]))


def _print_sample(folder: Path, plugins: tuple[str, ...]) -> None:
    from gpt_static.inference.model import load

    prompt = "The value of "
    text = load(folder, plugins=plugins).generate(prompt, max_new_tokens=240, temperature=0.7, top_k=20, seed=0)
    command = shlex.join(["gpt-static", "generate", str(folder), "--prompt", prompt, "--temperature", "0.7"])
    print(f"\nA sample from the model. For more, run: {command}\n\n{prompt}{text}")
