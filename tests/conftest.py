import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all the imported modules, for about a second.


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    """A developer's own keys and tracing must neither change a result nor be used."""
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith(
            ("OPENAI_", "LANGSMITH_", "LANGCHAIN_", "TOOLWIRE_DB")
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server() as running:
        yield running
