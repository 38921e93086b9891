import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opvet import Report, Result
from opvet._model.errors import OpvetError
from opvet._model.finding import Location
from opvet._report.triage import Triage
from tests.report.samples import finding

FILE = Path("known.json")
ENTRY = {"code": "gradient-mismatch", "subject": "Norm", "reason": "why"}


def write(*items, file=FILE):
    file.write_text(json.dumps({"format_version": 1, "findings": items}))


def items():
    return json.loads(FILE.read_text())["findings"]


def run(findings, examined=(), found_by="sweep", update=False):
    triage = Triage(found_by, FILE, update)
    for subject in examined:
        triage.examined(subject)
    return triage.conclude(triage.sift(Report(list(findings), [])))


@pytest.mark.parametrize(
    ("narrowing", "covered"),
    [
        ({}, True),
        ({"code": "crash"}, False),
        ({"subject": "Nor"}, False),
        ({"argument": "x"}, True),
        ({"argument": "y"}, False),
        ({"path": "./src/a.py"}, True),
        ({"path": "a.py"}, False),
        ({"severity": "error"}, True),
        ({"severity": "warning"}, False),
        ({"when": {"dtype": "float32"}}, True),
        ({"when": {"dtype": "float32", "device": "cuda"}}, False),
        ({"found_by": "lint src"}, True),
    ],
)
def test_an_entry_covers_what_meets_all_its_conditions(narrowing, covered):
    write(ENTRY | narrowing)
    one = finding(argument="x", location=Location("src/a.py", 3))
    triage = Triage("sweep", FILE)
    report = triage.conclude(triage.sift(Report([one], []), {"dtype": ["float32"]}))
    assert (report.ok, [w.reason for w in report.waived]) == (covered, ["why"] * covered)


def test_paths_start_at_the_file_wherever_the_program_goes(repository, monkeypatch):
    Path("ci").mkdir()
    write(ENTRY | {"path": "../src/a.py"}, file=Path("ci/known.json"))
    triage = Triage("run", Path("ci/known.json"))
    monkeypatch.chdir("ci")
    places = [Location("src/a.py", 1), Location(str(repository / "src/a.py"), 2)]
    assert triage.sift(Report([finding(location=place) for place in places], [])).ok


def test_a_check_that_failed_only_by_known_findings_is_skipped_not_passed():
    write(ENTRY)
    results = [Result(name, "gradient", "failed") for name in ("Norm", "Rope")]

    def outcomes(*findings):
        report = Triage("run", FILE).sift(Report(list(findings), results))
        return [(result.status, result.detail) for result in report.results]

    assert outcomes(finding(), finding(subject="Rope")) == [
        ("skipped", "known: why"),
        ("failed", ""),
    ]
    assert outcomes(finding(), finding(code="crash")) == [("failed", "")] * 2


def test_an_entry_that_is_gone_is_a_warning_with_its_reason():
    write(ENTRY)
    report = run([], examined=["Norm"])
    (stale,) = report.findings
    assert report.ok and (stale.code, stale.subject) == ("stale-known-finding", "Norm")
    assert ("reason", "why") in stale.notes
    assert not run([finding()], examined=["Norm"]).findings


@pytest.mark.parametrize(
    ("fields", "found_by", "all_checks", "stale"),
    [
        ({}, "sweep --vary", True, True),
        ({}, "run", True, False),
        ({"subject": "Other"}, "sweep", True, False),
        ({"found_by": "run"}, "run", True, True),
        ({"found_by": "run"}, "sweep", True, False),
        ({"found_by": "sweep --vary"}, "sweep", True, False),
        ({"when": {"dtype": "bfloat16"}}, "sweep", True, False),
        ({}, "sweep", False, False),
        ({"when": {"check": "gradient"}}, "sweep", False, True),
        ({"when": {"check": "alias"}}, "sweep", False, False),
    ],
)
def test_only_a_run_that_would_have_found_it_removes_an_entry(fields, found_by, all_checks, stale):
    write(ENTRY | fields)
    triage = Triage(found_by, FILE, update=True)
    triage.examined("Norm", {"dtype": ["float32"], "check": ["gradient"]}, all_checks)
    triage.conclude(Report([], []))
    assert items() == ([] if stale else [ENTRY | fields])
    assert ("removed gradient-mismatch of Norm (why)" in triage.changes) == stale


def test_what_an_update_records():
    Path("pyproject.toml").write_text('[tool.opvet]\nignore = ["crash"]')
    triage = Triage("sweep --vary", FILE, update=True)
    hazard = finding(severity="warning", argument="x", location=Location("/opt/torch/a.py", 1))
    triage.sift(Report([hazard, hazard, finding(code="crash")], []), record={"dtype": "float16"})
    assert triage.sift(Report([finding(subject="Later")], []), record=None).findings
    triage.conclude(Report([], []))
    settings = {"when": {"dtype": "float16"}, "found_by": "sweep --vary"}
    narrowing = {"severity": "warning", "argument": "x", "reason": "not yet reviewed"}
    assert items() == [ENTRY | settings | narrowing]


def test_an_edit_made_during_the_run_is_kept():
    write(ENTRY)
    triage = Triage("sweep", FILE, update=True)
    report = triage.sift(Report([finding(), finding(subject="New")], []))
    write(ENTRY | {"reason": "better"}, ENTRY | {"subject": "Mine"})
    triage.conclude(report)
    assert [(item["subject"], item["reason"]) for item in items()] == [
        ("Norm", "better"),
        ("Mine", "why"),
        ("New", "not yet reviewed"),
    ]


def test_if_the_update_fails_the_new_findings_are_reported():
    triage = Triage("sweep", FILE, update=True)
    report = triage.sift(Report([finding()], []))
    FILE.write_text("<<<<<<< HEAD")
    report = triage.conclude(report)
    assert (report.findings, report.waived) == ([finding()], [])
    assert "cannot read the known findings" in report.incomplete


@pytest.mark.parametrize(
    ("known", "update", "message"),
    [
        (FILE, False, "No such file"),
        (None, True, "no known-findings file to update"),
        (Path("absent/known.json"), True, "its folder is missing"),
    ],
)
def test_a_missing_file_is_refused_before_the_work(known, update, message):
    with pytest.raises(OpvetError, match=message):
        Triage("run", known, update)


SUBJECTS = st.sampled_from("ABC")
FINDINGS = st.lists(
    st.builds(
        finding,
        subject=SUBJECTS,
        code=st.sampled_from(["crash", "gradient-mismatch"]),
        severity=st.sampled_from(["error", "warning"]),
        argument=st.sampled_from([None, "x", "y"]),
    ),
    max_size=5,
)


@given(FINDINGS, FINDINGS, st.sets(SUBJECTS))
def test_an_update_makes_the_run_clean_and_keeps_every_reason_that_may_hold(first, then, examined):
    FILE.unlink(missing_ok=True)
    run(first, update=True)
    reasoned = [item | {"reason": f"reason {n}"} for n, item in enumerate(items())]
    write(*reasoned)

    before = run(then, examined)
    assert run(then, examined, update=True).ok
    assert not run(then, examined).findings
    lost = {item["reason"] for item in reasoned if item not in items()}
    stale = [one for one in before.findings if one.code == "stale-known-finding"]
    assert lost == {dict(one.notes)["reason"] for one in stale}
    assert {one.subject for one in stale} <= examined
    assert not lost & {waiver.reason for waiver in before.waived}

    settled = FILE.read_bytes()
    run(then, examined, update=True)
    assert FILE.read_bytes() == settled
    assert not run([finding(subject="D")]).ok
