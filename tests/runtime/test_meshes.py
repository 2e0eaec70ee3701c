from pathlib import Path

import pytest

from tests.helpers.processes import ROOT, start_python


@pytest.mark.long
def test_on_four_devices():
    # JAX fixes its devices when it starts, so these cases need a process of their own.
    cases = Path(__file__).parents[1] / "helpers" / "mesh_cases.py"
    arguments = ["-m", "pytest", cases, "-q", "--tb=short", "-p", "no:cacheprovider"]
    process = start_python(*arguments, cwd=ROOT, JAX_NUM_CPU_DEVICES="4")
    output, errors = process.communicate()
    assert process.returncode == 0, (output + errors)[-8000:]
