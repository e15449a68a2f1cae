"""The samples and examples of release 0.1.0 run, with no change but the changelog's upgrade steps."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.streams import call_reply, text_reply

RELEASE = Path(__file__).with_name("0.1.0")
UPGRADE_STEPS = {
    "samples/models.py": ("from_stream(stream).bind_tools", "from_stream(stream, reask=0).bind_tools")
}


@pytest.fixture(autouse=True)
def endpoint(server, monkeypatch):
    for variable, value in {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none", "MODEL": "m"}.items():
        monkeypatch.setenv(variable, value)


def calls_the_first_tool_once(body):
    if "tools" not in body or body["messages"][-1]["role"] == "tool":
        return text_reply("It rains.")
    function = body["tools"][0]["function"]
    return call_reply(function["name"], dict.fromkeys(function["parameters"]["properties"], "Oslo"))


@pytest.mark.parametrize("page", sorted(RELEASE.glob("samples/*.py")), ids=lambda page: page.stem)
def test_the_samples_pass_their_own_assertions(page, server, tmp_path):
    server.respond = calls_the_first_tool_once
    if step := UPGRADE_STEPS.get(f"samples/{page.name}"):
        upgraded = page.read_text().replace(*step)
        page = tmp_path / page.name
        page.write_text(upgraded)
    runpy.run_path(str(page), run_name="sample")


@pytest.mark.parametrize("name", ["own_stream", "loop_before", "loop_after"])
def test_the_loops_answer_from_the_tools_result(name, server, capsys):
    replies = [call_reply("multiply", {"a": 1234, "b": 5678})]
    server.respond = lambda body: replies.pop() if replies else text_reply(body["messages"][-1]["content"])
    runpy.run_path(str(RELEASE / f"examples/{name}.py"), run_name="__main__")
    assert capsys.readouterr().out == f"{1234 * 5678}\n"


def test_the_graph_with_hooks_pauses_and_reports(capsys):
    runpy.run_path(str(RELEASE / "examples/hooks_in_a_graph.py"), run_name="__main__")
    assert capsys.readouterr().out.startswith("Approving: {'order': 'A7'}\nClosed after 4 messages.\n")


@pytest.mark.sweep
def test_the_worker_pauses_and_refunds():
    pytest.importorskip("psycopg", reason="needs the extra postgres")
    urls = {
        name: os.environ.get(f"TOOLWIRE_TEST_{name}") or pytest.skip("needs .ci/services")
        for name in ("POSTGRES_URL", "REDIS_URL")
    }
    command = [sys.executable, "-B", RELEASE / "examples/workers/worker.py", uuid4().hex, "--user", "ada"]
    paused, done = (
        json.loads(subprocess.check_output([*command, *words], env=os.environ | urls))
        for words in (["--say", "refund A7"], ["--decide", "approve"])
    )
    assert paused == {"needs_approval": [["refund", {"order": "A7"}]]}
    assert done["answer"].startswith("Refunded A7 to ada")
