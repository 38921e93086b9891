"""Input past a limit is named in a warning, and input that could explode is cut short."""

import pytest

import opvet
from opvet._lint.flow import machine
from opvet._lint.source import MAX_FILE_BYTES
from tests.lint.samples import FAULTY, SOUND, places


def with_backward(*lines):
    return SOUND.replace("return g, None", "\n        ".join(lines))


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (FAULTY + "#" * MAX_FILE_BYTES, "4 MiB"),
        (with_backward("return " + "(" * 300 + "g" + ")" * 300), "nested"),
        (with_backward("return " + "g + " * 20_000 + "g"), "nested"),
        (with_backward("return " + "g + " * 900 + "g"), "nested"),
        (with_backward("return g" + ".t()" * 900), "nested"),
        (
            with_backward(
                *["for i in range(8):"] * 1,
                *[f"{' ' * n}for i in range(8):" for n in range(1, 8)],
                " " * 8 + "pass",
            ),
            "50,000 statements",
        ),
    ],
    ids=["size", "brackets", "sum-for-the-parser", "sum", "chain", "loops"],
)
def test_names_what_is_past_a_limit_and_goes_on(write, content, reason):
    write("large.py", content)
    write("ops.py", FAULTY)
    report = opvet.lint(".")
    assert [finding.code for finding in report.findings] == ["unread-source", "too-few-gradients"]
    assert report.findings[0].location.path == "large.py"
    assert reason in report.findings[0].message


def test_a_file_of_the_largest_size_is_read(write):
    report = opvet.lint(write("ops.py", FAULTY.ljust(MAX_FILE_BYTES, "#")))
    assert places(report) == [("too-few-gradients", "ops.py:10")]


@pytest.mark.parametrize(
    "lines",
    [
        [f"if g.size({i}): g = g * {i}" for i in range(100)],
        ["t = (None,)", *["t = t + t"] * 100],
        ["t = (g,)", *["t = (t, t)"] * 100, "print(len(t)); helper(t)"],
        ["t = [ctx]", *["t = (t, t)"] * 100, "helper(t)"],
        ["n = 3", *["n = n * n"] * 100, "t = (None,) * n"],
        ["t = (None,) * 10 ** 12", "u = [None] * 1000000000000"],
        ["a = g.any()", *[f"a = a and g.size({i}) or not a" for i in range(100)]],
    ],
    ids=[
        "branches",
        "doubling",
        "nesting",
        "nesting-with-ctx",
        "squaring",
        "repeating",
        "conditions",
    ],
)
def test_work_that_could_double_on_each_line_does_not(write, monkeypatch, lines):
    monkeypatch.setattr(machine, "MAX_STEPS", 2000)
    report = opvet.lint(write("ops.py", with_backward(*lines, "return g * 2")))
    assert [finding.code for finding in report.findings] == ["too-few-gradients"]


@pytest.mark.parametrize(
    "prefix",
    [
        "A = (None,)\n" + "A = A + A\n" * 100,
        "A = B\nB = A\n",
        "from ops import A\n",
        "class A(A): pass\n",
    ],
    ids=["doubling", "cycle", "import-of-itself", "own-base"],
)
def test_a_name_without_a_value_leaves_the_count_undecided(write, prefix):
    report = opvet.lint(write("ops.py", prefix + with_backward("return (g,) + A")))
    assert report.findings == []
    assert [result.status for result in report.results] == ["inconclusive", "passed"]


def test_helpers_that_call_each_other(write):
    helpers = "def ping(t): return pong(t)\ndef pong(t): return ping(t.mul_(2))\n"
    report = opvet.lint(write("ops.py", helpers + with_backward("return ping(g), None")))
    assert [finding.code for finding in report.findings] == ["cotangent-mutation"]


def test_a_file_with_many_names_and_lines(write):
    functions = (
        FAULTY.replace("Scale", f"Scale{i}")
        .replace("factor):", "factor=1):")
        .partition("def scale")[0]
        + f"scale{i} = Scale{i}.apply\nscale{i}(1, 2)\n"
        + "\n" * 30
        for i in range(80)
    )
    report = opvet.lint(write("ops.py", "".join(functions)))
    assert [(f.severity, f.location.line) for f in report.findings] == [
        ("error", 10 + 43 * i) for i in range(80)
    ]


def test_a_registration_that_is_nested_too_deeply(write):
    report = opvet.lint(write("ops.py", FAULTY + f"torch.library.register_fake(a{'.b' * 1200}, f)"))
    assert [finding.code for finding in report.findings] == ["unread-source", "too-few-gradients"]
