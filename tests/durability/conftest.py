import multiprocessing
import os

import pytest

from tests.durability.worker import open_saver


def server_url(name):
    variable = f"TOOLWIRE_TEST_{name}_URL"
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set; see .ci/services")


@pytest.fixture
def postgres_url():
    pytest.importorskip("langgraph.checkpoint.postgres", reason="the postgres extra is not installed")
    return server_url("POSTGRES")


@pytest.fixture
def pgbouncer_url(postgres_url):
    return server_url("PGBOUNCER")


@pytest.fixture
def redis_url():
    return server_url("REDIS")


@pytest.fixture(params=["sqlite", "postgres"])
def database(request, tmp_path):
    is_postgres = request.param == "postgres"
    location = request.getfixturevalue("postgres_url") if is_postgres else str(tmp_path / "threads.db")
    with open_saver(location) as saver:
        saver.setup()
    return location


@pytest.fixture(scope="session")
def processes():
    """Starts processes that share nothing with this one, and need not each import LangChain."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "tests.durability.worker", "langgraph.checkpoint.postgres"])
    return context
