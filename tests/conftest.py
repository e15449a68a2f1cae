import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.server import Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """A run of the whole suite uses two processes, unless `-n` says otherwise."""
    is_whole = config.args_source is config.ArgsSource.TESTPATHS and not hasattr(config, "workerinput")
    if is_whole and getattr(config.option, "numprocesses", 0) is None and not config.option.usepdb:
        config.option.numprocesses, config.option.dist = 2, "loadfile"
    return (yield)


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all the imported modules, for about a second.


@pytest.fixture(autouse=True)
def no_ambient_settings(monkeypatch):
    """A developer's own keys and tracing must neither change a result nor be used."""
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name.startswith(
            ("OPENAI_", "ANTHROPIC_", "OLLAMA_", "LANGSMITH_", "LANGCHAIN_", "TOOLWIRE_DB")
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    with Server() as running:
        yield running
