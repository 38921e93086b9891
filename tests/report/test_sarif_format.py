import json
import re

import pytest
from hypothesis import given

from opvet import Report
from opvet._model import catalogue
from opvet._model.finding import Location
from opvet._report import formats
from tests.report.samples import finding, full_report, report_of, texts


def run_of(report):
    log = json.loads(formats.render(report, "sarif").encode("ascii"))
    assert log["version"] == "2.1.0"
    (run,) = log["runs"]
    return run


def place_of(result):
    (location,) = result["locations"]
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]


def test_each_finding_that_counts_is_a_result_with_its_rule_from_the_catalogue():
    run = run_of(full_report())
    assert [(r["ruleId"], r["level"]) for r in run["results"]] == [
        ("gradient-mismatch", "error"),
        ("missing-fake", "warning"),
    ]
    for result in run["results"]:
        rule = run["tool"]["driver"]["rules"][result["ruleIndex"]]
        entry = catalogue.entry(result["ruleId"])
        assert rule["id"] == entry.code
        assert rule["shortDescription"]["text"] == entry.summary
        assert rule["help"]["markdown"] == entry.explanation
    first = run["results"][0]
    assert place_of(first) == ("kernels/norm.py", {"startLine": 41, "startColumn": 9})
    assert first["message"]["text"].split("\n") == [
        "Norm: the gradient of `x` is wrong",
        "when: x is float32[35, 64]",
        "hint: is the last block left out?",
        "replay: opvet.check(fn, args)",
    ]


@pytest.mark.parametrize(
    ("path", "uri"),
    [
        ("a.py", "src/a.py"),
        ("../lib/./a.py", "lib/a.py"),
        ("{top}/lib/a.py", "lib/a.py"),
        ("my ops#1:é%.py", "src/my%20ops%231%3A%C3%A9%25.py"),
        ("\udcff.py", "src/%FF.py"),
    ],
)
def test_uris_start_at_the_top_of_the_repository(repository, monkeypatch, path, uri):
    (repository / "src").mkdir()
    monkeypatch.chdir(repository / "src")
    where = Location(path.format(top=repository), 0)
    (result,) = run_of(Report([finding(location=where)], []))["results"]
    assert place_of(result) == (uri, {"startLine": 1})


def test_findings_without_a_place_in_the_repository_get_one_and_stay_apart():
    outside = finding(subject="aten::add", location=Location("/opt/torch/ops.py", 7))
    results = run_of(Report([outside, finding(), finding()], []))["results"]
    assert [place_of(result)[0] for result in results] == ["pyproject.toml"] * 3
    assert results[0]["message"]["text"].endswith("at: /opt/torch/ops.py:7")
    fingerprints = [r["partialFingerprints"]["primaryLocationLineHash"] for r in results]
    assert len(set(fingerprints)) == 3
    (alone,) = run_of(Report([finding(message="other figures")], []))["results"]
    assert alone["partialFingerprints"]["primaryLocationLineHash"] == fingerprints[1]


def test_what_was_not_checked_is_told():
    (invocation,) = run_of(full_report())["invocations"]
    (notice,) = invocation["toolExecutionNotifications"]
    assert invocation["executionSuccessful"]
    assert notice["message"]["text"] == "Norm: alias inconclusive: it is random"
    (invocation,) = run_of(Report([], [], incomplete="interrupted"))["invocations"]
    assert not invocation["executionSuccessful"]


def test_words_make_no_link_or_placeholder():
    (result,) = run_of(Report([finding(message="f[i](x) of {0}")], []))["results"]
    assert result["message"]["text"] == "Norm: f[i] (x) of {{0}}"


@given(texts)
def test_any_words_give_valid_unicode_and_a_relative_uri(text):
    run = run_of(report_of(text))
    assert json.dumps(run, ensure_ascii=False).encode("utf-8")
    assert re.fullmatch(r"[\w.~%-][\w.~%/-]*", place_of(run["results"][0])[0], re.ASCII)
