import sys

import pytest
from hypothesis import HealthCheck, settings

import minigrad as mg

settings.register_profile(
    "quick", max_examples=25, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "error::minigrad.SlowLoopWarning")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """A test needs PyTorch if it takes the fixture `torch`, or runs the code on the manual's page about it."""
    for item in items:
        if "torch" in item.fixturenames or item.name.endswith("[pytorch.md]"):
            item.add_marker("extras")


@pytest.fixture
def gpu():
    """Makes the simulator's barriers several times cheaper."""
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test once with its new tensors on each device."""
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    with mg.on_device(request.param):
        yield request.param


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
