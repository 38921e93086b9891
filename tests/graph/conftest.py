import logging

import pytest


@pytest.fixture(autouse=True)
def _no_structured_traces(monkeypatch):
    """pytest hears loggers that do not propagate, so torch would log a stack for each guard."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
