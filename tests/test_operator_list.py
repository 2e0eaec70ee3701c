import runpy

from tests.helpers.processes import ROOT


def test_the_list_of_operators_is_fresh():
    script = runpy.run_path(str(ROOT / "docs/list_operators.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["fresh_page"](), "run python docs/list_operators.py"
