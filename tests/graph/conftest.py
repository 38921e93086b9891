import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_structured_traces(monkeypatch):
    """pytest hears loggers that do not propagate, so torch would log a stack for each guard."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
