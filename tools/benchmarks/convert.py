"""Peak resident memory of converting, growing and averaging, against three times the largest tensor plus 300 MB."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt_static.interchange.origin import open_pretrained


def measure(*arguments: object) -> tuple[float, float]:
    """Megabytes, mapped pages included, and seconds."""
    command = [sys.executable, "-m", "gpt_static", *map(str, arguments), "--weights_format", "safetensors"]
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss * 1024 / 1e6, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    origin = open_pretrained(parser.parse_args().model)
    assert origin.weights is not None
    limit = 3 * 4 * max(map(math.prod, origin.weights.shapes.values())) / 1e6 + 300
    print("| From | To | Peak MB | Limit MB | Seconds |\n|---|---|---|---|---|")
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        native, paddlenlp, hf, grown, mean = (Path(scratch, name) for name in "abcde")
        longer = 2 * origin.config.max_position_embeddings
        growth = "--add_special_tokens", "<|new|>", "--max_position_embeddings", longer, "--dtype", "bfloat16"
        for kind, to, arguments in (
            (origin.format, "native", ("convert", origin.folder, native)),
            ("native", "paddlenlp", ("convert", native, paddlenlp, "--to", "paddlenlp")),
            ("paddlenlp", "hf", ("convert", paddlenlp, hf, "--to", "hf")),
            ("native", "hf, grown, bfloat16", ("convert", native, grown, "--to", "hf", *growth)),
            ("all three", "their mean, native", ("average", native, paddlenlp, hf, "--output_dir", mean)),
        ):
            peak, seconds = measure(*arguments)
            print(f"| {kind} | {to} | {peak:.0f} | {limit:.0f} | {seconds:.1f} |", flush=True)
            peaks.append(peak)
    sys.exit(max(peaks) > limit)


if __name__ == "__main__":
    main()
