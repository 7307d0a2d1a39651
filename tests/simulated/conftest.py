import pytest

from tests.simulated.build import environment


@pytest.fixture(scope="session")
def accelerator(tmp_path_factory):
    """The variables with which `--device gpu` means the simulated device, multiplying in full fp32."""
    return environment() | {"NVIDIA_TF32_OVERRIDE": "0", "TMPDIR": str(tmp_path_factory.mktemp("rings"))}
