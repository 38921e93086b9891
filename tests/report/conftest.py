import pytest


@pytest.fixture(autouse=True)
def repository(tmp_path, monkeypatch):
    """Each test runs at the top of an empty repository, out of reach of any configuration."""
    top = tmp_path / "repository"
    (top / ".git").mkdir(parents=True)
    monkeypatch.chdir(top)
    return top
