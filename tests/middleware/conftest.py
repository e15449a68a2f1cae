from functools import partial

import pytest
from langchain.agents import create_agent as stock_agent

import toolwire
from tests.hooks.support import ainvoke, invoke
from tests.support.sweeps import sweep_half_of_the_variants


@pytest.fixture(
    params=[partial(toolwire.create_agent, strict=True), stock_agent], ids=["toolwire", "langchain"]
)
def build(request):
    return request.param


@pytest.fixture(params=[invoke, ainvoke])
def run(request):
    return request.param


def pytest_itemcollected(item):
    sweep_half_of_the_variants(item)
