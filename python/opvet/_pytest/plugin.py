"""The `opvet_device` fixture. pytest loads this module in every run, so it imports no torch."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from opvet._model.errors import OpvetError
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


def pytest_sessionstart(session: pytest.Session) -> None:
    # Not in the fixture: a test that does not use it must not pass on the wrong GPU either.
    arch = session.config.getoption("opvet_arch")
    if arch not in (None, "cpu"):
        try:
            devices.select_gpu(arch)
        except OpvetError as error:
            pytest.exit(str(error), returncode=pytest.ExitCode.TESTS_FAILED)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opvet_device" in metafunc.fixturenames:
        metafunc.parametrize("opvet_device", _archs(metafunc.config), indirect=True)


@pytest.fixture(scope="session")
def opvet_device(request: pytest.FixtureRequest) -> torch.device:
    """The device to put a test's tensors on. See --opvet-arch."""
    # pytest does not parametrise unittest classes: they run once, on the GPU if there is one.
    return devices.current(getattr(request, "param", None) or _archs(request.config)[-1])


def _archs(config: pytest.Config) -> list[str]:
    arch = config.getoption("opvet_arch")
    return [arch] if arch else devices.local_archs()
