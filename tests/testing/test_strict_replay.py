"""Recording anywhere, and a replay that fails for a request that was not recorded."""

import json
import logging
import stat
from concurrent.futures import ProcessPoolExecutor
from datetime import datetime

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from starlette.testclient import TestClient

from tests.support.stacks import calling, ours, script, text
from tests.support.streams import schema
from toolwire import ChatToolwire, UsageError, create_agent
from toolwire.gateway import create_app
from toolwire.testing import record, replay

KEY = "sk-a/very-secret-key"


def read(path: str) -> str:
    """Read a file."""
    return "text"


def entries(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def answer(model, question="Read a.", thread="t1", tool=read):
    agent = create_agent(model, [tool], system_prompt="Be brief.", checkpointer=InMemorySaver())
    return agent.invoke({"messages": question}, {"configurable": {"thread_id": thread}})["messages"][-1].text


@pytest.mark.parametrize(
    "settings",
    [{"api": api} for api in ("chat", "responses", "messages", "ollama")] + [{"provider": "mistral"}],
    ids=str,
)
def test_ids_fitting_and_second_tries_are_no_difference(server, tmp_path, settings):
    leak = text('<tool_call>{"name": "read", "arguments": {"path": "a"}}</tool_call>')  # It gets a random id.
    script(server, calling("read", path=[]), leak, text("Done."))
    assert answer(ours(server, "qwen3", http_client=record(tmp_path / "day"), **settings)) == "Done."
    assert answer(replay(tmp_path / "day")) == answer(replay(tmp_path / "day", provider="gemini")) == "Done."


def test_another_question_result_or_tool_is_an_error_that_shows_it(server, tmp_path):
    script(server, calling("read", path="a"), text("Done."))
    answer(ours(server, http_client=record(tmp_path / "day")))

    def changed(result, description):
        def read(path: str) -> str:
            return result

        read.__doc__ = description
        return read

    for options, difference in [
        ({"question": "Wipe a."}, r"-user: Read a\.\n\+user: Wipe a\."),
        ({"tool": changed("other", "Read a file.")}, r"-tool: text\n\+tool: other"),
        ({"tool": changed("text", "Shred a file.")}, r"\+tool read: Shred"),
    ]:
        with pytest.raises(UsageError, match=difference):
            answer(replay(tmp_path / "day"), **options)
        assert answer(replay(tmp_path / "day", strict=False), **options) == "Done."


def test_an_id_picks_one_incident(server, tmp_path):
    model = ours(server, http_client=record(tmp_path / "day"))
    for thread in ("t1", "t2"):
        script(server, text(f"In {thread}."))
        answer(model, thread=thread)
    assert answer(replay(tmp_path / "day", id="t2")) == "In t2."
    with pytest.raises(UsageError, match="no exchange with the id"):
        replay(tmp_path / "day", id="t3")


@pytest.mark.parametrize("setting", ["http_client", "http_async_client"])
async def test_async_calls_are_recorded_with_their_time_and_thread(server, tmp_path, setting):
    script(server, text("Hi."))
    model = ours(server, **{setting: record(tmp_path / "day")})
    await model.ainvoke("One", {"configurable": {"thread_id": "t1"}})
    await create_agent(model).ainvoke({"messages": "Two"}, {"configurable": {"thread_id": "t2"}})
    assert [entry["thread"] for entry in entries(tmp_path / "day")] == ["t1", "t2"]
    assert all(
        datetime.fromisoformat(entry["time"]).tzinfo and entry["seconds"] > 0
        for entry in entries(tmp_path / "day")
    )
    assert (await replay(tmp_path / "day").ainvoke("Two")).text == "Hi."


def post(url, path, words="Go.", count=1):
    app = create_app(ChatToolwire(model="m", base_url=url, api_key=KEY), record=path)
    body = {"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": words}]}
    with TestClient(app, base_url="http://localhost/v1") as client:
        return [
            client.post("/messages", json=body).raise_for_status().headers["x-request-id"]
            for _ in range(count)
        ]


def test_the_gateway_records_under_its_request_id_and_writes_no_key(server, tmp_path):
    script(server, text("Hi."))
    (tmp_path / "day").write_text('{"toolwire_recording": 2, "cut')
    [request_id] = post(server.url, tmp_path / "day", f"My key is {KEY}")
    assert stat.S_IMODE((tmp_path / "day").stat().st_mode) == 0o600
    entry = json.loads((tmp_path / "day").read_text().splitlines()[1])
    assert (entry["id"], entry["request"]["messages"][0]["content"]) == (request_id, "My key is [key]")


@pytest.mark.sweep
def test_several_workers_share_one_file(server, tmp_path):
    script(server, text("Hi."))
    with ProcessPoolExecutor(3) as workers:
        done = [workers.submit(post, server.url, tmp_path / "day", letter * 300_000, 20) for letter in "abc"]
        ids = [request_id for each in done for request_id in each.result()]
    assert sorted(entry["id"] for entry in entries(tmp_path / "day")) == sorted(ids)


def test_a_failed_write_fails_no_request(server, tmp_path, caplog):
    script(server, text("Hi."))
    model = ours(server, http_client=record(tmp_path / "day")).bind_tools([schema("read")])
    (tmp_path / "day").unlink()
    (tmp_path / "day").mkdir()
    with caplog.at_level(logging.ERROR):
        assert model.invoke("Go.").text == "Hi."
    assert "Could not write" in caplog.text
