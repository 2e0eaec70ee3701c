"""The script for a GPU, in its small form on the CPU."""

import pytest

from tests.helpers.extras import import_or_skip
from tests.helpers.processes import output_of, start_python


@pytest.mark.long
def test_the_small_form_runs_to_its_end(tmp_path):
    import_or_skip("transformers")
    output_of(start_python("-m", "benchmarks.device", "--small", tmp_path / "results.md"))
    lines = (tmp_path / "results.md").read_text().splitlines()
    assert any(" passed" in line for line in lines)
    rows = [line.split(" | ") for line in lines if line.startswith("|")][2:]
    assert [row[0] for row in rows] == ["| mlp", "| gradient of mlp", "| Llama, int4"]
    assert all(float(cell) > 0 for row in rows for cell in row[1:4])
