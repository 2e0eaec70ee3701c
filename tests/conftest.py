import math
import time
from collections import Counter
from pathlib import Path

import jax
import pytest

TESTS = Path(__file__).parent
ALWAYS_OPTIMISED = [TESTS / name for name in ("models", "numerics", "passes", "test_examples.py")]


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile all tests as XLA usually does"
    )
    parser.addoption("--until", type=float, help="skip the tests that would start after this epoch")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            if seen[item.function] % marker.args[0]:
                item.add_marker("long")
            seen[item.function] += 1
    # With `--until`, a slow machine then loses only some cases of the largest sweeps.
    items.sort(key=lambda item: item.path.name.startswith("test_backend_"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("until") or math.inf):
        pytest.skip("out of time")


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    """The tiny programs of most tests take far longer to optimise than to run."""
    is_usual = any(map(request.path.is_relative_to, ALWAYS_OPTIMISED))
    if marker := request.node.get_closest_marker("optimised"):
        is_usual = marker.kwargs.get("worthwhile", True)
    is_quick = not (is_usual or request.config.getoption("optimised"))
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # For child processes.


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
