import json
import math
from pathlib import Path

from opvet import Report
from tests.report.samples import AWKWARD, finding, full_report, report_of

STORED = Path(__file__).absolute().parent / "stored"


def holds(new, old):
    """Whether a program written for `old` finds all that it reads in `new`."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return type(new) is type(old) and new == old


def test_format_1_only_ever_gains_fields():
    # Never rewrite the stored file to make this pass: users' programs read that format.
    stored = json.loads((STORED / "report-1.json").read_text())
    assert stored["format_version"] == 1
    assert holds(json.loads(full_report().to_json()), stored)


def test_a_users_words_come_back_unchanged():
    text = report_of(AWKWARD).to_json()
    first = json.loads(text)["findings"][0]
    assert text.isascii()
    assert first["subject"] == first["location"]["path"] == first["notes"][0][1] == AWKWARD


def test_an_error_that_is_not_finite_is_null():
    report = Report([finding(error_map=((math.nan, math.inf, 0.5),))], [])
    assert json.loads(report.to_json())["findings"][0]["error_map"] == [[None, None, 0.5]]
