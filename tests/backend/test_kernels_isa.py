"""The choice of instruction set. A process keeps one, so each other one gets a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpt_static.backend import kernels
from gpt_static.errors import InputError

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.parametrize("name", kernels.INSTRUCTION_SETS)
def test_kernel_tests_pass_on(name):
    if name not in kernels.supported_instruction_sets():
        pytest.skip(f"this CPU lacks {name}")
    if name == kernels.instruction_set():
        pytest.skip(f"the other tests of this run use {name}")
    files = [HERE / f"test_{name}.py" for name in ("kernels", "kernels_attention", "kernels_llama", "fusion")]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    environment = os.environ | {kernels.ISA_VARIABLE: name}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def choose(monkeypatch):
    """What instruction_set() would say in a new process, on a CPU without AVX-512."""
    monkeypatch.setattr(kernels, "supported_instruction_sets", lambda: ["avx2", "portable"])

    def choose(name):
        monkeypatch.setenv(kernels.ISA_VARIABLE, name)
        return kernels.instruction_set.__wrapped__()

    return choose


def test_the_fastest_is_the_default_and_the_variable_overrides_it(choose):
    assert [choose(""), choose("portable")] == ["avx2", "portable"]


@pytest.mark.parametrize(("name", "cause"), [("avx512", "this CPU lacks"), ("sse9", "no such instruction set")])
def test_an_unusable_name_is_refused(choose, name, cause):
    with pytest.raises(InputError, match=f"GPT_STATIC_ISA={name}: {cause}.*avx2, portable"):
        choose(name)
