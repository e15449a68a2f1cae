import pytest

import toolwire
from tests.hooks.support import ainvoke, hand_built, invoke
from tests.support.sweeps import sweep_half_of_the_variants


@pytest.fixture(params=[toolwire.create_agent, hand_built])
def build(request):
    return request.param


@pytest.fixture(params=[invoke, ainvoke])
def run(request):
    return request.param


def pytest_itemcollected(item):
    sweep_half_of_the_variants(item)
    # A warning that a test does not expect is a false alarm.
    item.add_marker(pytest.mark.filterwarnings("error::toolwire.hooks.HookWarning"), append=False)
