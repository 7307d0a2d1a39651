"""How much memory this machine has in all. What is free at the moment plays no part, so every run reads the same."""

import os
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path


def host_memory(root: Path = Path("/")) -> int:
    """Physical memory, capped by the limit of this process's control group and of those above it."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *_container_limits(root)])


def swap_space(root: Path = Path("/")) -> int:
    lines = _read(root / "proc/meminfo").splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("SwapTotal:"))


def may_use_gpu(device: str | None) -> bool:
    """Whether --device can turn out to be a GPU. Only Paddle knows for certain, and it is not loaded yet."""
    if device is not None:
        return device == "gpu"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(True for _ in metadata.distributions(name="paddlepaddle-gpu"))


def gpu_memories() -> list[int]:
    """Of each GPU in the machine. Empty where the driver does not say."""
    command = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
        return [int(mebibytes) << 20 for mebibytes in answer.split()]
    except (OSError, ValueError, subprocess.SubprocessError):
        return []


def _container_limits(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            limit = _read(root / "sys/fs/cgroup" / mount / folder / name).strip()
            if limit.isdecimal():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
