import pytest
from hypothesis import settings

from gpt_static.backend.process import start_paddle, untuned_environment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Before any test module imports Paddle, as in a real run.
with untuned_environment():
    start_paddle()


@pytest.fixture
def workspace(tmp_path):
    from tests.support.runs import Workspace

    return Workspace(tmp_path)
