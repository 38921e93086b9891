"""The `opvet_device` fixture. pytest loads this module in every run, so it imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from opvet._pytest import devices

if TYPE_CHECKING:
    import torch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("opvet").addoption(
        "--opvet-arch",
        type=devices.parse_arch,
        metavar="ARCH",
        help="where opvet_device puts tests: cpu, or a GPU architecture such as sm90, which must "
        "then be present (default: the CPU, and also the current GPU if there is one)",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opvet_device" in metafunc.fixturenames:
        arch = metafunc.config.getoption("opvet_arch")
        archs = [arch] if arch else devices.local_archs()
        metafunc.parametrize("opvet_device", archs, indirect=True)


@pytest.fixture(scope="session")
def opvet_device(request: pytest.FixtureRequest) -> torch.device:
    """The device to put a test's tensors on. See --opvet-arch."""
    # unittest classes are not parametrised, and get the last of the default devices.
    arch = getattr(request, "param", None) or request.config.getoption("opvet_arch")
    return devices.device_for(arch or devices.local_archs()[-1])
