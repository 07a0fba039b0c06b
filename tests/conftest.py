import os

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("soak", settings.get_profile("quick"), max_examples=500, derandomize=False)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def seeded():
    mg.seed(0)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def threads():
    """Sets the thread count for one test."""
    before = mg.get_num_threads()
    yield mg.set_num_threads
    mg.set_num_threads(before)
