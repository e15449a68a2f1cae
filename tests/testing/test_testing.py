import gzip
import threading
from pathlib import Path

import pytest
from langchain_core.exceptions import ModelAuthenticationError, ModelConnectionError, ModelError
from langchain_core.messages import AIMessage

from tests.support.server import Answer, json_answer
from tests.support.streams import TOOLS, call_reply, delta, events, made, text_reply
from toolwire import ChatToolwire, UsageError
from toolwire.testing import ScriptedModel, call, record, replay

KEY = "sk-very-secret-0123456789"
FORMAT_1 = Path(__file__).with_name("recording-v1.jsonl")


def test_a_script_is_played_in_order_and_requests_are_recorded():
    invalid = AIMessage("", invalid_tool_calls=[{"id": "1", "name": "rooms", "args": "{}", "error": None}])
    model = ScriptedModel([["Sure.", call("book", room="a"), call("rooms")], invalid, KeyError("x")])
    first = model.bind_tools(TOOLS, tool_choice="any").invoke("Go")
    assert first.text == "Sure."
    assert made(first) == [("book", {"room": "a"}), ("rooms", {})]
    assert model.requests[0].tools == TOOLS
    assert model.requests[0].tool_choice == "required"
    assert made(model.invoke("Go")) == []
    with pytest.raises(KeyError):
        model.invoke("Go")
    with pytest.raises(UsageError, match="3 replies"):
        model.invoke("Go")


def play_through(model):
    reply = model.bind_tools(TOOLS).invoke("订房")
    assert reply.additional_kwargs["reasoning_content"] == "想"
    assert made(reply) == [("book", {"room": "a"})]
    for kind in (ModelAuthenticationError, ModelConnectionError):
        with pytest.raises(kind):
            model.invoke("Again")


def record_to(path, server):
    server.replies = [
        [delta(reasoning_content="想"), *call_reply("book", '{"room": "a",}')],
        json_answer({"error": {"message": f"Incorrect key {KEY}"}}, 401),
        Answer([events([delta(content="Hi")], done=False), b"data: \xe6\x83"], broken=True),
    ]
    play_through(ChatToolwire(model="m", base_url=server.url, api_key=KEY, http_client=record(path)))


def test_a_recording_replays_replies_and_faults_and_holds_no_key(server, tmp_path):
    record_to(tmp_path / "bug.jsonl", server)
    model = replay(tmp_path / "bug.jsonl")
    play_through(model)
    assert KEY not in (tmp_path / "bug.jsonl").read_text("utf-8")
    in_order = replay(tmp_path / "bug.jsonl", strict=False, max_retries=0)
    *_, last = in_order.batch([*"abcd"], {"max_concurrency": 1}, return_exceptions=True)
    assert isinstance(last, ModelError)
    assert "only 3 replies" in str(last)


def test_a_recording_of_format_1_still_opens():
    play_through(replay(FORMAT_1))


def test_a_recording_of_a_later_format_says_so(tmp_path):
    (tmp_path / "new.jsonl").write_text('{"toolwire_recording": 99}')
    with pytest.raises(UsageError, match="upgrade"):
        replay(tmp_path / "new.jsonl")


def test_a_reply_is_recorded_though_the_server_keeps_it_open(server, tmp_path):
    released = threading.Event()

    def lingers():
        yield events(text_reply("Hi"))
        released.wait(30)

    server.replies = [Answer(lingers())]
    ChatToolwire(model="m", base_url=server.url, http_client=record(tmp_path / "file")).invoke("Go")
    assert replay(tmp_path / "file").invoke("Go").text == "Hi"
    released.set()


def test_replies_find_their_requests_in_any_order(server, tmp_path):
    server.respond = lambda body: text_reply(body["messages"][0]["content"].upper())
    ChatToolwire(model="m", base_url=server.url, http_client=record(tmp_path / "file")).batch([*"abc"])
    model = replay(tmp_path / "file")
    assert [model.invoke(text).text for text in "cab"] == [*"CAB"]


def test_a_retry_is_replayed_and_a_final_failure_stays_one(server, tmp_path):
    busy = Answer([b'{"error": "busy"}'], 503, headers={"retry-after-ms": "1"})
    server.replies = [busy, text_reply("One"), json_answer({"error": "too long"}, 400), text_reply("Three")]

    def converse(model):
        assert model.invoke("1").text == "One"
        with pytest.raises(ModelError, match="too long"):
            model.invoke("2")
        assert model.invoke("3").text == "Three"

    converse(ChatToolwire(model="m", base_url=server.url, http_client=record(tmp_path / "file")))
    converse(replay(tmp_path / "file"))


def test_a_reply_that_a_proxy_compressed_is_recorded_as_text(server, tmp_path):
    server.replies = [Answer([gzip.compress(events(text_reply("Hi")))], headers={"content-encoding": "gzip"})]
    ChatToolwire(model="m", base_url=server.url, http_client=record(tmp_path / "file")).invoke("Go")
    assert replay(tmp_path / "file").invoke("Go").text == "Hi"


def test_a_file_that_cannot_be_written_or_read_is_named_at_once(tmp_path):
    with pytest.raises(UsageError, match="Cannot record to"):
        record(tmp_path / "missing" / "file")
    (tmp_path / "file").write_text(FORMAT_1.read_text("utf-8"), "utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        replay(tmp_path / "file")
