"""Each faulty operator gets one finding, at its simplest trigger, and its sound twin gets none."""

import re
from pathlib import Path

import pytest

import opvet
from opvet._checks.registry import CHECKS
from opvet._model import catalogue
from tests.faults.kit import all_pairs
from tests.support.reports import codes

PAIRS = all_pairs()
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("name", PAIRS)
def test_faulty_twin(name):
    """With the one kind of variation that it needs. The benchmark runs these with all kinds."""
    pair = PAIRS[name]
    vary = [pair.trigger] if pair.trigger else False
    report = pair.twin(bug=True).check(vary=vary)
    assert codes(report) == [(pair.severity, pair.code)], str(report)
    replay = re.fullmatch(r'.*only=\["(\w+)"\], vary=(.*), seed=0\)', report.findings[0].replay)
    assert replay[2] == str(vary).replace("'", '"')
    if pair.code.endswith("mismatch"):
        assert {row.check: row.status for row in report.results}[replay[1]] != "passed"


@pytest.mark.parametrize("name", PAIRS)
def test_sound_twin(name):
    """With every check and every kind of variation. The benchmark lifts the limit on cases."""
    report = PAIRS[name].twin(bug=False).check(max_cases=36)
    assert not report.findings, str(report)


def test_a_gradient_of_another_shape_is_named_if_it_is_wrong():
    twin = PAIRS["broadcast_gradient_in_the_wrong_slot"].twin(bug=True)
    assert codes(twin.check(only=["backward"], vary=False)) == [("warning", "gradient-shape")]


def test_every_code_that_a_check_can_give_has_a_pair():
    package = Path(opvet.__file__).parent
    folders = ("_checks", "_compare", "_gradcheck", "_hooks")
    files = [file for folder in folders for file in package.glob(f"{folder}/**/*.py")]
    # These have theirs in tests/streams, tests/triton_kernels and tests/ranks.
    files = [
        file for file in files if not {file.parent.name, file.stem} & {"streams", "triton", "ranks"}
    ]
    source = "".join(file.read_text("utf-8") for file in files)
    given = {code for code in catalogue.codes() if f'"{code}"' in source}
    assert len(given) > len(CHECKS)
    assert given == {pair.code for pair in PAIRS.values()} | {"gradient-shape", "precision-loss"}
