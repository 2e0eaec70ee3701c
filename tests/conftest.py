from pathlib import Path

import jax
import pytest

TESTS = Path(__file__).parent
ALWAYS_OPTIMISED = [TESTS / name for name in ("models", "numerics", "passes", "test_examples.py")]


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile all tests as XLA usually does"
    )


@pytest.fixture(autouse=True)
def optimisation(request):
    """The tiny programs of most tests take far longer to optimise than to run."""
    is_usual = any(map(request.path.is_relative_to, ALWAYS_OPTIMISED))
    is_usual |= request.config.getoption("optimised") or "optimised" in request.node.keywords
    jax.config.update("jax_disable_most_optimizations", not is_usual)


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
