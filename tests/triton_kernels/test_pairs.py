import linecache

import pytest

from tests.support.reports import codes
from tests.triton_kernels.kit import check, result_of
from tests.triton_kernels.pairs import PAIRS


@pytest.mark.parametrize("name", PAIRS)
def test_the_fault_is_found_at_its_line(name):
    make, severity, code, vary = PAIRS[name]
    report = check(*make(faulty=True), vary=vary)
    assert codes(report) == [(severity, code)], str(report)
    (finding,) = report.findings
    assert "`_" in finding.message  # The kernel.
    line = linecache.getline(finding.location.path, finding.location.line)
    assert ("@jit" if code.startswith("autotune") else f"# {name}") in line


@pytest.mark.parametrize("name", PAIRS)
def test_the_twin_passes(name):
    make, _, _, vary = PAIRS[name]
    report = check(*make(faulty=False), vary=vary)
    assert not report.findings and result_of(report).status == "passed", str(report)
