"""Imports the packages that only some environments have."""

import importlib
import importlib.util

import pytest

ABSENT = "not installed: "


def import_or_skip(name):
    """Skips if the package is not installed. One that is there and does not import is an error."""
    __tracebackhide__ = True  # The summary then names the caller's line.
    package = name.partition(".")[0]
    if importlib.util.find_spec(package) is None:
        pytest.skip(ABSENT + package, allow_module_level=True)
    return importlib.import_module(name)
