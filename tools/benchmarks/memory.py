"""Peak memory per worker, above that of the same layout on a model of next to no size."""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from harness import Shape, Trainer, cpu_name, our_command, write_inputs

ACTIVATION_HEAVY = Shape(12, 128, 4, 512, 8, 256)
WEIGHT_HEAVY = Shape(12, 768, 12, 16, 1, 1024)
CASES: Mapping[str, tuple[Shape, Sequence[Mapping[str, object]]]] = {
    "recompute": (ACTIVATION_HEAVY, [{}, {"use_recompute": 1}]),
    "amp": (ACTIVATION_HEAVY, [{}, *({"use_amp": 1, "amp_level": level} for level in ("O1", "O2"))]),
    "sharding": (WEIGHT_HEAVY, [{}, *({"sharding_degree": 4, "sharding_stage": stage} for stage in (1, 2, 3))]),
    "sequence": (ACTIVATION_HEAVY, [{"mp_degree": 2}, {"mp_degree": 2, "sequence_parallel": 1}]),
    "context": (Shape(8, 256, 4, 8192, 1, 256), [{}, {"cp_degree": 2}]),
    "pipeline": (ACTIVATION_HEAVY, [{"pp_degree": 2, "global_batch_size": 8 * count} for count in (4, 16)]),
}


def peak_megabytes(shape: Shape, flags: Mapping[str, object]) -> float:
    """Of the largest worker, after two steps."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_inputs(shape, folder)
        with closing(Trainer(our_command(shape, folder, folder / "run", **flags))) as trainer:
            return trainer.peak_bytes() / 1e6


def above_bare(shape: Shape, flags: Mapping[str, object]) -> float:
    degrees = {name: value for name, value in flags.items() if name.endswith("_degree")}
    bare = replace(shape, layers=4, hidden=shape.heads, seq_len=2, batch=1, vocabulary=8)
    return peak_megabytes(shape, flags) - peak_megabytes(bare, degrees)


def activations(shape: Shape, flags: Mapping[str, object]) -> float:
    """What a micro-batch of twice the size adds. The weights and the executor take no part in that."""
    return peak_megabytes(replace(shape, batch=2 * shape.batch), flags) - peak_megabytes(shape, flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--activations", action="store_true", help=activations.__doc__)
    options = parser.parse_args()
    print(cpu_name())
    print("| Shape | Flags | MB | Share of the first |\n|---|---|---|---|")
    for name in options.cases:
        shape, variants = CASES[name]
        peaks: list[float] = []
        for flags in variants:
            peaks.append((activations if options.activations else above_bare)(shape, flags))
            words = " ".join(f"--{flag} {value}" for flag, value in flags.items())
            print(f"| {shape} | {words} | {peaks[-1]:.0f} | {peaks[-1] / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
