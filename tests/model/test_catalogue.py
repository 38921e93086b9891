import re

import pytest

from opvet._model import catalogue


def test_the_codes_that_users_rely_on_are_there():
    fixed = {"undeclared-mutation", "undeclared-alias", "gradient-mismatch", "too-few-gradients"}
    assert fixed <= set(catalogue.codes())


@pytest.mark.parametrize("code", catalogue.codes())
def test_a_page_fits_every_place_that_shows_it(code):
    entry = catalogue.entry(code)
    assert re.fullmatch(r"[a-z]+(-[a-z]+)*", code)
    # The summary is a cell of a Markdown table.
    assert entry.summary.endswith(".") and "|" not in entry.summary
    # GitHub takes 1,024 characters for each description of a SARIF rule.
    assert len(entry.summary) <= 1024
    assert 0 < len(entry.explanation.partition("\n\n")[0]) <= 1024
