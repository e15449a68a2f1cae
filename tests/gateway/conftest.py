from contextlib import ExitStack

import pytest

from tests.support.gateway import serving
from tests.support.protocols import APIS
from toolwire import ChatToolwire
from toolwire.gateway import create_app


@pytest.fixture(params=APIS)
def api(request):
    """The client's protocol."""
    return request.param


@pytest.fixture
def gateway(server):
    """Starts a gateway in front of `server`, which speaks `upstream`, and gives its base URL."""
    with ExitStack() as stack:

        def start(upstream="chat", settings=None, **options):
            defaults = {"model": "qwen3", "base_url": server.url, "api": upstream, "api_key": "upstreams-key"}
            model = ChatToolwire(**defaults | (settings or {}))
            return stack.enter_context(serving(create_app(model, **options)))

        yield start
