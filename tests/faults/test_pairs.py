"""Each faulty operator gets one finding, at its simplest trigger, and its sound twin gets none."""

import re
from pathlib import Path

import pytest

import opvet
from opvet._checks.runner import CHECKS
from opvet._model import catalogue
from tests.faults.kit import all_pairs

PAIRS = all_pairs()
pytestmark = pytest.mark.filterwarnings("ignore")


def verdicts(report):
    return [(finding.severity, finding.code) for finding in report.findings]


@pytest.mark.parametrize("name", PAIRS)
def test_pair(name):
    """With the one kind of variation that it needs. The benchmark runs these with all kinds."""
    pair = PAIRS[name]
    vary = [pair.trigger] if pair.trigger else False
    faulty = pair.twin(bug=True).check(vary=vary)
    assert verdicts(faulty) == [(pair.severity, pair.code)], str(faulty)
    replay = re.fullmatch(r'.*only=\["(\w+)"\], vary=(.*), seed=0\)', faulty.findings[0].replay)
    assert replay[2] == str(vary).replace("'", '"')

    sound = pair.twin(bug=False).check(vary=vary, only=[replay[1]])
    assert not sound.findings, str(sound)


def test_every_code_that_a_check_can_give_has_a_pair():
    package = Path(opvet.__file__).parent
    files = [*package.glob("_checks/**/*.py"), *package.glob("_hooks/*.py")]
    source = "".join(file.read_text("utf-8") for file in files)
    given = {code for code in catalogue.codes() if f'"{code}"' in source}
    assert len(given) > len(CHECKS)
    assert given == {pair.code for pair in PAIRS.values()}
