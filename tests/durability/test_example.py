"""examples/workers, run as its reader would run it."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import httpx
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/workers"


def environment(**settings):
    return {key: value for key, value in os.environ.items() if not key.startswith("AGENT_")} | settings


def test_each_turn_on_a_new_worker(postgres_url, redis_url):
    command = [sys.executable, EXAMPLE / "worker.py", uuid4().hex, "--user", "ada"]
    settings = environment(POSTGRES_URL=postgres_url, REDIS_URL=redis_url)

    def worker(*arguments):
        done = subprocess.run(
            [*command, *arguments], env=settings, capture_output=True, text=True, check=False
        )
        return done.stderr if done.returncode else json.loads(done.stdout)

    assert worker("--say", "refund A7") == {"needs_approval": [["refund", {"order": "A7"}]]}
    assert worker("--decide", "approve")["answer"].startswith("Refunded A7 to ada")
    assert worker("--decide", "approve") == "Nothing in this thread waits for a decision.\n"


@pytest.fixture
def langgraph_server(tmp_path):
    """The variable names the `langgraph` program of an environment with langgraph-cli[inmem] and toolwire."""
    program = os.environ.get("TOOLWIRE_TEST_LANGGRAPH") or pytest.skip("TOOLWIRE_TEST_LANGGRAPH is not set")
    folder = shutil.copytree(EXAMPLE, tmp_path / "examples/workers")  # the server writes beside its config
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "dev", "--no-browser", "--no-reload", "--host", "127.0.0.1", "--port", str(port)]
    offline = environment(LANGGRAPH_CLI_NO_ANALYTICS="1", LANGGRAPH_NO_VERSION_CHECK="1")
    with (
        subprocess.Popen(command, cwd=folder, env=offline) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as client,
    ):
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(httpx.ConnectError):
                    client.get("/ok").raise_for_status()
                    break
                time.sleep(0.2)
            yield client
        finally:
            server.kill()


def test_langgraphs_own_server_runs_the_agent(langgraph_server):
    def post(path, **body):
        return langgraph_server.post(path, json=body).raise_for_status().json()

    runs = f"/threads/{post('/threads')['thread_id']}/runs/wait"

    def turn(**given):
        return post(runs, assistant_id="support", context={"user": "ada"}, **given)

    blocked = turn(input={"messages": [{"role": "user", "content": "my password is 1234"}]})
    assert [message["content"] for message in blocked["messages"]] == [
        "[This message was withheld.]",
        "Sorry, I can't help with that.",
    ]
    paused = turn(input={"messages": [{"role": "user", "content": "refund A7"}]})
    assert paused["__interrupt__"][0]["value"]["action_requests"][0]["args"] == {"order": "A7"}
    done = turn(command={"resume": {"decisions": [{"type": "approve"}]}})
    assert done["messages"][-1]["content"].startswith("Refunded A7 to ada")

    assistant = f"/assistants/{post('/assistants/search')[0]['assistant_id']}"
    drawn = langgraph_server.get(f"{assistant}/graph").json()
    assert "hooks.before_model" in {node["id"] for node in drawn["nodes"]}
    assert "messages" in langgraph_server.get(f"{assistant}/schemas").json()["input_schema"]["properties"]
