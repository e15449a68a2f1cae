import socket
import threading
from contextlib import ExitStack

import httpx
import pytest
import uvicorn


@pytest.fixture
def serve():
    """Runs an ASGI app on loopback, and gives a client for it."""
    with ExitStack() as stack:

        def start(app):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
            thread = threading.Thread(target=web.run, args=([listener],), daemon=True)
            thread.start()
            stack.callback(thread.join, 30)
            stack.callback(setattr, web, "should_exit", True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            return stack.enter_context(httpx.Client(base_url=url, timeout=30, trust_env=False))

        yield start
