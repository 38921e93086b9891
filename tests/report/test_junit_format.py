from xml.etree import ElementTree

from hypothesis import given

from opvet import Report
from opvet._model.finding import printable
from opvet._report import formats
from tests.report.samples import full_report, report_of, reports, texts


def parsed(report):
    return ElementTree.fromstring(formats.render(report, "junit").encode("ascii"))


def test_a_case_for_each_finding_and_each_check():
    root = parsed(full_report())
    cases = {
        (case.get("classname"), case.get("name")): [(e.tag, e.get("message")) for e in case]
        for case in root.iter("testcase")
    }
    assert cases == {
        ("Norm", "gradient-mismatch of x"): [("failure", "error: the gradient of `x` is wrong")],
        ("Norm", "alias"): [("skipped", "inconclusive: it is random")],
        ("Norm", "gradient"): [("failure", "failed: gradient-mismatch")],
        ("lib::pack", "missing-fake"): [("skipped", "warning: none")],
        ("lib::pack", "alias"): [("system-out", None)],
        ("lib::pack", "gradient"): [("skipped", "skipped: nothing requires grad")],
        ("Ste", "gradient-mismatch"): [("skipped", "known (straight through): wrong")],
    }
    assert root.find(".//failure").text == str(full_report().findings[0])


@given(reports())
def test_a_service_fails_the_run_exactly_when_the_report_is_not_ok(report):
    root = parsed(report)
    assert report.ok == (not root.findall(".//failure") + root.findall(".//error"))


@given(reports())
def test_counts_are_true_and_names_distinct(report):
    root = parsed(report)
    for element in [root, *root]:
        for count, tag in [("tests", "testcase"), ("failures", "failure"), ("errors", "error")]:
            assert int(element.get(count)) == len(element.findall(f".//{tag}"))
    for suite in root:
        assert int(suite.get("skipped")) == len(suite.findall(".//skipped"))
        assert len({case.get("name") for case in suite}) == len(suite)


def test_an_empty_report_has_one_skipped_case():
    assert [e.tag for e in parsed(Report([], [])).find(".//testcase")] == ["skipped"]


@given(texts)
def test_any_words_survive_as_text(text):
    failure = parsed(report_of(text)).find(".//failure")
    assert failure.get("message") == f"error: {printable(text)}"
