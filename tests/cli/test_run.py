import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from tests.support.server import json_answer
from tests.support.streams import call_reply, delta, part, text_reply
from toolwire import ChatToolwire

GUARD = "from toolwire.middleware import WordGuard\nguard = WordGuard(['secret'], reply='Not that.')\n"


@pytest.fixture(params=["sqlite", "postgres"])
def stored(request):
    """The options that name a new thread in a database."""
    database = "other.sqlite" if request.param == "sqlite" else os.environ.get("TOOLWIRE_TEST_POSTGRES_URL")
    if not database:
        pytest.skip("needs TOOLWIRE_TEST_POSTGRES_URL")
    return ["--db", database, "--thread", uuid.uuid4().hex]


def test_standard_output_holds_only_the_answer(toolwire, server, at, notes):
    server.replies = [call_reply("note", {"text": "milk"}), text_reply("Done.")]
    result = toolwire("run", "--tools", notes.tools, *at, stdin=b"Note milk.\n")
    assert result.code == 0
    assert result.out == "Done.\n"
    assert notes.written() == ["milk"]
    assert "noted milk" in result.err


def test_json_reports_calls_answer_and_trace(toolwire, server, at, notes):
    Path("guards.py").write_text(GUARD)
    server.replies = [call_reply("note", {"text": "milk"}), text_reply("Done.")]
    report = toolwire(
        "run", "Go", "--tools", notes.tools, "--middleware", "guards.py", "--json", "--trace", *at
    ).json
    assert report["status"] == "answered"
    assert report["answer"] == "Done."
    assert report["tool_calls"] == [{"name": "note", "args": {"text": "milk"}, "result": "noted milk"}]
    assert "WordGuard" in {run["middleware"] for run in report["trace"]}


def test_middleware_loads_from_a_module(toolwire, server, at):
    Path("own_guards.py").write_text(GUARD)
    result = toolwire("run", "A secret?", "--middleware", "own_guards:guard", *at)
    assert result.out == "Not that.\n"
    assert server.bodies == []


def test_a_thread_goes_on_and_is_listed_and_shown(toolwire, server, at, stored):
    server.replies = [text_reply("Hello [b]Ann."), text_reply("Ann.")]
    toolwire("run", "I am Ann.", *at, *stored)
    toolwire("run", "Who am I?", *at, *stored)
    assert [message["content"] for message in server.bodies[1]["messages"]] == [
        "I am Ann.",
        "Hello [b]Ann.",
        "Who am I?",
    ]
    listed = {thread["thread"]: thread for thread in toolwire("threads", "--json", *stored[:2]).json}
    assert listed[stored[3]]["messages"] == 4
    assert listed[stored[3]]["first"] == "I am Ann."
    assert "I am Ann." in toolwire("threads", *stored[:2]).out
    assert "answer   Hello [b]Ann." in toolwire("threads", stored[3], *stored[:2]).out


@pytest.mark.parametrize(("decision", "written"), [("approve", ["milk"]), ("reject", [])])
def test_a_paused_run_exits_with_3_and_is_decided_later(
    toolwire, server, at, notes, stored, decision, written
):
    server.replies = [call_reply("note", {"text": "milk"}), text_reply("Done.")]
    options = ["--tools", notes.tools, "--json", *at, *stored]
    paused = toolwire("run", "Go", "--approve", "note", *options)
    assert paused.code == 3
    assert paused.json["waiting"] == [{"name": "note", "args": {"text": "milk"}}]
    assert toolwire("threads", stored[3], "--json", *stored[:2]).json["paused"]
    assert toolwire("run", "Never mind", *options).code == 2
    assert notes.written() == []
    decided = toolwire("run", "--decide", decision, *options)
    assert decided.code == 0
    assert decided.json["answer"] == "Done."
    assert notes.written() == written
    assert toolwire("run", "--decide", decision, *options).code == 2
    assert notes.written() == written


def test_a_failure_exits_with_1_and_leaves_the_thread_usable(toolwire, server, at):
    server.replies = [json_answer({"error": {"message": "No."}}, 400), text_reply("Yes.")]
    failed = toolwire("run", "One", "--json", "--thread", "t", *at)
    assert failed.code == 1
    assert failed.json["status"] == "failed"
    assert toolwire("run", "Two", "--thread", "t", *at).out == "Yes.\n"


def test_an_answer_that_was_cut_short_is_a_failure(toolwire, server, at):
    server.replies = [[delta(content="The answer is"), delta("length")]]
    result = toolwire("run", "Go", *at)
    assert result.code == 1
    assert result.out == ""
    assert "cut short (length)" in result.err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--tools", "nowhere.py"], "no file nowhere.py"),
        (["--tools", "no_such_module"], "Cannot import"),
        (["--tools", "broken.py"], "ZeroDivisionError"),
        (["--tools", "empty.py"], "holds no tools"),
        (["--middleware", "empty.py:guard"], "has no 'guard'"),
        (["--approve", "nope"], "none of the tools"),
        (["--db", "mysql://x"], "SQLite file or a postgresql"),
        (["--db", "broken.py"], "not a database"),
        (["--format", "nope"], "hermes"),
        (["--extra-body", "{top_k: 1}"], "takes a JSON object"),
        (["--thinking", "much"], "off, on, low"),
        (["--extra-body", "[1]"], "takes a JSON object"),
    ],
)
def test_a_mistake_is_one_line_and_asks_no_model(toolwire, server, at, options, cause):
    Path("broken.py").write_text("1 / 0\n" * 100)
    Path("empty.py").write_text("")
    result = toolwire("run", "Go", *options, *at)
    assert (result.code != 0) is True
    assert server.bodies == []
    assert len(result.err.splitlines()) == 1
    assert cause in result.err


@pytest.mark.parametrize("command", ["run", "chat"])
def test_model_options_reach_the_request(toolwire, server, at, command):
    server.replies = [text_reply("Hi.")]
    toolwire(command, "--max-tokens", 50, "--extra-body", '{"top_k": 20}', *at, stdin=b"Go\n")
    assert server.bodies[0]["max_tokens"] == 50
    assert server.bodies[0]["top_k"] == 20


@pytest.mark.parametrize("command", ["run", "chat"])
def test_thinking_is_sent_as_the_library_sends_it(toolwire, server, at, command, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "k")
    server.respond = lambda body: text_reply("Hi.")
    for word, setting in {"off": False, "ON": True, "low": "low"}.items():
        toolwire(command, "--thinking", word, "--provider", "openrouter", *at, stdin=b"Go\n")
        ChatToolwire(
            model="m", provider="openrouter", base_url=server.url, api_key="k", thinking=setting
        ).invoke("Go")
    assert server.bodies[::2] == server.bodies[1::2]
    assert len({str(body) for body in server.bodies}) == 3


def test_a_refusal_is_a_failure(toolwire, server, at):
    server.replies = [[delta(refusal="Not that."), delta("stop")]]
    result = toolwire("run", "Go", *at)
    assert result.code == 1
    assert ("refused: Not that." in result.err) is True


def test_listing_makes_no_database_out_of_a_typo(toolwire):
    assert toolwire("threads", "--db", "typo/none.db").code == 2
    assert Path("typo").exists() is False


REWRITERS = """
from langchain.agents.middleware import SummarizationMiddleware
from toolwire.middleware import Reask
from toolwire.testing import ScriptedModel

reask = Reask(lambda answer: "In digits." if answer.text == "four" else None)
writer = ScriptedModel(["So far."] * 9)
summary = SummarizationMiddleware(writer, trigger=("messages", 4), keep=("messages", 2))
"""


@pytest.mark.parametrize(("middleware", "answers"), [("reask", ["four", "4"]), ("summary", ["4"])])
def test_the_report_covers_a_turn_that_middleware_rewrote(toolwire, server, at, notes, middleware, answers):
    Path("rewriters.py").write_text(REWRITERS)
    usage = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}
    calls = [[part(0, text, "note", f'{{"text": "{text}"}}'), delta("tool_calls")] for text in "abc"]
    server.replies = [[*reply, usage] for reply in (*calls, *map(text_reply, answers))]
    result = toolwire(
        "run", "Go", "--json", "--tools", notes.tools, "--middleware", f"rewriters.py:{middleware}", *at
    )
    assert [call["result"] for call in result.json["tool_calls"]] == ["noted a", "noted b", "noted c"]
    assert result.json["answer"] == "4"
    assert result.json["usage"]["input_tokens"] == 10 * len(server.bodies)
    assert result.err.endswith("".join(f"answer   {answer}\n" for answer in answers))


@pytest.mark.sweep
def test_what_a_tool_prints_stays_out_of_standard_output(server, at):
    Path("loud.py").write_text(
        'import os\ndef shout():\n    "Shout."\n    print("one")\n    os.system("echo two")\n'
    )
    server.replies = [call_reply("shout", {}), text_reply("Done.")]
    command = [sys.executable, "-m", "toolwire", "run", "Go", "--tools", "loud.py", *at]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == "Done.\n"
    assert ("one\ntwo\n" in result.stderr) is True


def test_piped_chat_input_loses_its_byte_order_mark(toolwire, server, at):
    server.replies = [text_reply("Hi.")]
    toolwire("chat", *at, stdin="\ufeff你好\r\n".encode())
    assert server.bodies[0]["messages"] == [{"role": "user", "content": "你好"}]


def test_chat_names_piped_input_that_is_not_utf8(toolwire, at, server):
    result = toolwire("chat", *at, stdin="你好\n".encode("gbk"))
    assert result.code == 2
    assert ("not UTF-8" in result.err) is True
    assert server.bodies == []


def test_a_reply_that_is_empty_twice_fails_a_run_with_tools(toolwire, server, at, notes):
    server.respond = lambda body: text_reply("")
    result = toolwire("run", *at, "--tools", notes.tools, "Hi")
    assert result.code == 1
    assert result.out == ""
    assert ("neither text" in result.err) is True
    assert len(server.bodies) == 2
