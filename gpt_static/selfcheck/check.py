"""Train a tiny model through the real command on each layout, and compare it with the reference."""

import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from gpt_static.checkpoint.boxes import Box
from gpt_static.config.model import ModelConfig
from gpt_static.config.options import to_arguments
from gpt_static.config.train import train_config
from gpt_static.data.batches import make_batch
from gpt_static.files import write_json
from gpt_static.selfcheck.reference import ReferenceAdamW
from gpt_static.selfcheck.reference_gpt import ReferenceGPT
from gpt_static.selfcheck.reference_llama import ReferenceLlama
from gpt_static.train.inputs import RunInputs, open_inputs
from gpt_static.train.learning_rate import learning_rate
from gpt_static.train.report.metrics import METRICS, read_metrics

_GPT = ModelConfig(61, 32, 4, 4, 64, 16, initializer_range=0.1, eos_token_id=60)
_MODELS = {"gpt": _GPT, "llama": replace(_GPT, model_type="llama", num_key_value_heads=2, rope_theta=100.0)}
_REFERENCES: Mapping[str, type[ReferenceGPT | ReferenceLlama]] = {"gpt": ReferenceGPT, "llama": ReferenceLlama}
_SETTINGS = {"split": "1", "micro_batch_size": 2, "global_batch_size": 16, "max_steps": 5, "max_lr": 3e-3}
_TIMEOUT_SECONDS = 600

CASES: tuple[Mapping[str, Any], ...] = (
    {},
    {"use_recompute": True},
    {"use_amp": True},
    {"use_amp": True, "amp_level": "O2", "amp_dtype": "float16", "scale_loss": 1024},
    {"model_type": "llama"},
    {"model_type": "llama", "use_amp": True, "amp_level": "O2"},
    {"dp_degree": 2},
    *({"sharding_degree": 2, "sharding_stage": stage} for stage in (1, 2, 3)),
    {"pp_degree": 2},
    {"pp_degree": 2, "virtual_pp_degree": 2},
    {"mp_degree": 2},
    {"mp_degree": 2, "sequence_parallel": True},
    {"mp_degree": 2, "use_amp": True, "amp_level": "O2"},
    {"pp_degree": 2, "mp_degree": 2},
    {"model_type": "llama", "pp_degree": 2, "virtual_pp_degree": 2, "mp_degree": 2, "sequence_parallel": True},
    {"dp_degree": 2, "sharding_degree": 2},
    {"dp_degree": 2, "pp_degree": 2, "mp_degree": 2, "use_recompute": True},
    {"sharding_degree": 2, "sharding_stage": 3, "pp_degree": 2, "mp_degree": 2, "use_recompute": True},
)


@dataclass(frozen=True)
class Outcome:
    flags: Mapping[str, Any]
    loss_error: float = math.inf
    norm_error: float = math.inf
    """The largest relative errors over the steps."""
    failure: str = ""

    @property
    def passed(self) -> bool:
        loss, norm = (2e-2, 5e-2) if self.flags.get("use_amp") else (1e-5, 1e-4)
        return self.loss_error <= loss and self.norm_error <= norm


def check_layouts(device: str, workers: int) -> Iterator[Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _write_inputs(folder)
        common = {"input_dir": folder, "output_dir": folder, "device": device}
        common |= {**_SETTINGS, "grad_clip": 0.5, "weight_decay": 0.1, "check_accuracy": True}
        families = {family: common | {"model_name_or_path": folder / family} for family in _MODELS}
        curves = {
            family: _reference_curve(open_inputs(train_config(flags), None)) for family, flags in families.items()
        }
        for index, case in enumerate(CASES):
            family = case.get("model_type", "gpt")
            if math.prod(case.get(f"{axis}_degree", 1) for axis in ("dp", "sharding", "pp", "mp")) <= workers:
                yield _run(case, {**families[family], **case, "output_dir": folder / f"run{index}"}, curves[family])


def _write_inputs(folder: Path) -> None:
    """Short documents, so that micro-batches have different numbers of unmasked tokens."""
    for family, config in _MODELS.items():
        (folder / family).mkdir()
        write_json(folder / family / "config.json", config.to_json())
    random = np.random.default_rng(0)
    documents = [np.append(random.integers(0, 60, random.integers(1, 20)), 60) for _ in range(200)]
    np.save(folder / "check_ids.npy", np.concatenate(documents).astype(np.uint16))
    np.savez(folder / "check_idx.npz", lens=np.array([len(document) for document in documents], np.int32))


def _reference_curve(inputs: RunInputs) -> list[tuple[float, float]]:
    """The loss and gradient norm of each step."""
    options, loop, size = inputs.config.optimizer, inputs.config.loop, inputs.layout.global_batch_size
    weights = {name: each.initial(loop.seed, Box.whole(each.shape)) for name, each in inputs.model.parameters.items()}
    model = _REFERENCES[inputs.model.config.model_type](inputs.model.config, weights)
    adam, curve = ReferenceAdamW(model.weights, options), []
    assert inputs.splits.train is not None
    for done in range(loop.max_steps):
        batch = make_batch(inputs.splits.train.windows(done * size + np.arange(size)), 60, _GPT.vocab_size)
        loss, gradients = model.loss_and_gradients(batch.tokens, batch.labels, batch.loss_mask)
        curve.append((loss, adam.update(gradients, learning_rate(options, loop.max_steps, done + 1, size))))
    return curve


def _run(case: Mapping[str, Any], flags: Mapping[str, Any], expected: list[tuple[float, float]]) -> Outcome:
    command = [sys.executable, "-m", "gpt_static", "train", *to_arguments(train_config(flags))]
    environment = os.environ | {"NVIDIA_TF32_OVERRIDE": "0"}  # TF32 would round fp32 products to 10 bits.
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return Outcome(case, failure=f"It did not finish in {_TIMEOUT_SECONDS} s.")
    if done.returncode:
        return Outcome(case, failure=done.stderr[-2000:])
    records = [record for _, record in read_metrics(flags["output_dir"] / METRICS) if record]
    found = np.array([(record["loss"], record["grad_norm"]) for record in records], np.float64)
    loss_error, norm_error = np.abs(found / np.array(expected) - 1).max(axis=0)
    return Outcome(case, loss_error, norm_error)
