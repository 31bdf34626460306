import pytest

from conformal_cli.job import night


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Drawing it takes far longer than a small night."""
    monkeypatch.setattr(night, "has_extra", lambda extra: False)
