"""Peak resident memory of converting safetensors to safetensors, against three times the largest tensor plus 300 MB."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpt_static.interchange.origin import open_pretrained

CONVERT = """
import pathlib, sys
from gpt_static.config.convert import ConvertConfig
from gpt_static.interchange.conversion import convert
convert(ConvertConfig(sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3], weights_format="safetensors"))
"""


def measure(source: str, destination: Path, to: str) -> tuple[float, float]:
    """Megabytes, mapped pages included, and seconds."""
    command = [sys.executable, "-c", CONVERT, source, str(destination), to]
    started = time.perf_counter()
    process = subprocess.Popen(command)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Converting {source} failed.")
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
        source, kind = str(origin.folder), origin.format
        for to in ("native", "paddlenlp", "hf"):
            peak, seconds = measure(source, Path(scratch, to), to)
            print(f"| {kind} | {to} | {peak:.0f} | {limit:.0f} | {seconds:.1f} |", flush=True)
            source, kind = str(Path(scratch, to)), to
            peaks.append(peak)
    sys.exit(max(peaks) > limit)


if __name__ == "__main__":
    main()
