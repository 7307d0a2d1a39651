"""Other toolkits, each run in the environment that scripts/setup_peers.sh makes for it.

GPT_STATIC_PEERS may name another checkout that has those environments.
"""

import os
import subprocess
from pathlib import Path

import pytest

from tests.support.runs import ROOT


def run_peer(name, script, *arguments):
    """Run tests/peers/SCRIPT under the toolkit `name`, and return what it printed."""
    environment = Path(os.environ.get("GPT_STATIC_PEERS", ROOT)) / f".venv-{name}"
    if not (environment / "installed").exists():
        pytest.skip(f"needs {name} in an environment of its own: run scripts/setup_peers.sh")
    command = [environment / "bin" / "python", ROOT / "tests" / "peers" / script, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
