from functools import partial

import pytest
from langchain.agents import create_agent as stock_agent

import toolwire
from tests.hooks.support import ainvoke, invoke


@pytest.fixture(
    params=[partial(toolwire.create_agent, strict=True), stock_agent], ids=["toolwire", "langchain"]
)
def build(request):
    return request.param


@pytest.fixture(params=[invoke, ainvoke])
def run(request):
    return request.param
