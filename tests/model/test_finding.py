import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opvet import Finding
from opvet._model.finding import Location, printable


def finding(**fields):
    base = {"code": "gradient-mismatch", "severity": "error", "message": "wrong", "subject": "Norm"}
    return Finding(**base | fields)


def test_text_has_the_place_the_evidence_and_then_the_replay():
    where = Location("norm.py", 41, 12, "Norm.backward", "    return dx, None")
    shown = finding(location=where, notes=(("when", "x is odd"),), replay="opvet.check(fn, args)")
    assert str(where) == "norm.py:41"
    assert str(shown).split("\n") == [
        "error[gradient-mismatch] Norm: wrong",
        "  --> norm.py:41:12, in Norm.backward",
        "   | return dx, None",
        "   |        ^",
        "  when     x is odd",
        "  replay   opvet.check(fn, args)",
    ]


@pytest.mark.parametrize("before", ["", "\t\tif a:\t", "s = '\x1b\x00'; ", "x + " * 5000])
def test_the_caret_is_under_the_column(before):
    where = Location("a.py", 1, len(before) + 1, excerpt=before + "@ + y" + " + z" * 5000)
    line, caret = str(finding(location=where)).split("\n")[2:]
    assert line.index("@") == caret.index("^")
    assert len(line) < 300


def test_a_code_must_be_in_the_catalogue():
    with pytest.raises(ValueError, match="'made-up' is not in the catalogue"):
        finding(code="made-up")


def test_it_crosses_a_process_boundary():
    sent = finding(location=Location("a.py", 1), error_map=((0.0, 1.0),))
    assert pickle.loads(pickle.dumps(sent)) == sent


def test_printable_spells_out_only_what_a_terminal_would_obey():
    assert printable("größe 寸法 a\\b") == "größe 寸法 a\\b"
    assert printable("\x1b[2J\r\n\x9b\u202e\udcff") == r"\x1b[2J\r\n\x9b\u202e\udcff"


@given(st.text(st.characters(codec=None)))
def test_no_field_adds_a_line_or_a_control_character(text):
    where = Location(text, 1, 1, text, text)
    shown = finding(subject=text, message=text, location=where, notes=((text, text),))
    lines = str(shown).split("\n")
    assert len(lines) == 5 and all(line.isprintable() for line in lines)
