import gc
from collections import Counter
from pathlib import Path

import jax
import pytest

from tests.helpers import processes
from tests.helpers.extras import ABSENT

TESTS = Path(__file__).parent
ALWAYS_OPTIMISED = [
    TESTS / name
    for name in (
        "end_to_end",
        "numerics",
        "passes/test_passes.py",
        "transforms/test_long_attention.py",
        "test_examples.py",
    )
]

gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage in cycles.


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile all tests as XLA usually does"
    )
    parser.addoption(
        "--may-skip",
        metavar="PACKAGES",
        help="fail every skip that is not for lack of one of these comma-separated packages",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        for name, others in [("sampled", "long"), ("thinned", "slow")]:
            marker = item.get_closest_marker(name)
            if marker and seen[item.function] % marker.args[0]:
                item.add_marker(others)
        seen[item.function] += 1


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if not all(marker.kwargs.get("raises") for marker in item.iter_markers("xfail")):
        pytest.fail("an expected failure must name its exception, with raises=", pytrace=False)


def fail_unless_allowed(report, config):
    packages = config.getoption("may_skip")
    if packages is not None and report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        if reason.rpartition(ABSENT)[2] not in packages.split(","):
            report.outcome, report.longrepr = "failed", f"{path}:{line}: {reason} (see --may-skip)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_unless_allowed((yield), collector.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return fail_unless_allowed((yield), item.config)


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    """The tiny programs of most tests take far longer to optimise than to run."""
    is_usual = any(map(request.path.is_relative_to, ALWAYS_OPTIMISED))
    if marker := request.node.get_closest_marker("optimised"):
        is_usual = marker.kwargs.get("worthwhile", True)
    is_quick = not (is_usual or request.config.getoption("optimised"))
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # For child processes.
    is_offered = jax.__version_info__[:2] == (0, 10)
    if is_quick and is_offered and not request.node.get_closest_marker("usual_emitters"):
        use_older_emitters(monkeypatch)


def use_older_emitters(monkeypatch):
    """They compile three times as fast. XLA_FLAGS would choose them for all tests of a process."""
    from jax._src import compiler

    usual = compiler.get_compile_options

    def options(*args, env_options_overrides=None, **kwargs):
        overrides = {"xla_cpu_use_fusion_emitters": False, **(env_options_overrides or {})}
        return usual(*args, env_options_overrides=overrides, **kwargs)

    monkeypatch.setattr(compiler, "get_compile_options", options)
    monkeypatch.setitem(processes.ENVIRONMENT, "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
