import re

from hypothesis import given

from opvet import Report, Result
from opvet._model.attempt import Attempt
from opvet._report import text_format
from tests.report.samples import full_report, report_of, texts


def test_findings_then_checks_then_variations_then_the_verdict():
    report = full_report()
    assert str(report).split("\n\n") == [
        *map(str, report.findings),
        "lib::pack\n  alias     passed\n  gradient  skipped       nothing requires grad",
        "Norm\n  alias     inconclusive  it is random\n  gradient  failed        gradient-mismatch",
        "variations\n  sizes  refused 1     x is [1, 64] (ValueError: too small)",
        "FAILED: 1 error, 1 warning; checks: 1 failed, 1 inconclusive, 1 passed, 1 skipped; "
        "waived: 1 known",
    ]


def test_verdicts():
    assert str(Report([], [])) == "ok: no findings"
    assert str(Report([], [], incomplete="interrupted")) == (
        "INCOMPLETE: interrupted; so far: no findings"
    )


def test_a_long_detail_wraps_under_itself():
    lines = str(Report([], [Result("f", "alias", "passed", "word " * 50)])).split("\n")[1:-2]
    assert len(lines) > 1 and max(map(len, lines)) <= 100
    assert {line.index("word") for line in lines} == {23}


def test_alike_variations_share_a_line():
    attempts = [Attempt("f", "sizes", f"n is {n}", "tried") for n in range(5)]
    assert "tried 5       n is 0; n is 1; and 3 more\n" in str(Report([], [], variations=attempts))


def test_a_table_stands_in_for_the_checks():
    text = text_format.render(full_report(), table="one\ntwo\x1b")
    assert "\n\none\ntwo\\x1b\n\nFAILED" in text and "it is random" not in text


def test_colour_changes_nothing_else():
    coloured = text_format.render(full_report(), colour=True)
    assert coloured.startswith("\x1b[1;31merror[gradient-mismatch]\x1b[0m Norm")
    assert re.sub("\x1b\\[[0-9;]*m", "", coloured) == str(full_report())


@given(texts)
def test_a_users_words_cannot_steer_the_terminal(text):
    assert all(line.isprintable() for line in str(report_of(text)).split("\n"))
