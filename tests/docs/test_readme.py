import re
import runpy

import pytest

import opvet
from tests.docs.pages import PAGES, TOP


def test_the_finding_on_the_first_screen_is_the_examples(monkeypatch):
    monkeypatch.chdir(TOP)
    with pytest.raises(opvet.CheckFailed) as failed:
        runpy.run_path("examples/silu.py", run_name="__main__")
    (shown,) = (text for _, text in PAGES[0].fences("") if text.startswith("error["))

    def without_measurements(text):
        return re.sub(r"noise [\d.]+%|worst .*|(?<=--> )\S*(?=examples/)", "", text)

    assert without_measurements(str(failed.value)).startswith(without_measurements(shown))
