"""`chat` and `run` keep their requests within a context of 8,192 tokens."""

import json
import sys
from pathlib import Path

import pytest

from tests.support.server import json_answer
from tests.support.streams import call_reply, text_reply

CONTEXT = 8192
MANY_TOOLS = """
from mcp.server.fastmcp import FastMCP

server = FastMCP("depot", log_level="ERROR")
for number in range(64):
    def look_up(item: str, shelf: str = "", limit: int = 10) -> str:
        return f"{item}: " + "row of data. " * 150

    description = f"Look in depot {number}. " + "Details of use. " * 25
    server.add_tool(look_up, f"depot_{number}", description=description)
server.run()
"""


@pytest.fixture
def small(server):
    """The user's "NAME" has the model call that tool, after a search if it is not on offer."""

    def respond(body):
        if len(json.dumps([body["messages"], body.get("tools")])) // 4 > CONTEXT:
            server.overflows += 1
            return json_answer(
                {"error": {"message": f"The maximum context length is {CONTEXT} tokens."}}, 400
            )
        asked = [own["content"] for own in body["messages"] if own["role"] == "user"][-1].split()[0]
        last = body["messages"][-1]
        offered = [tool["function"]["name"] for tool in body.get("tools", ())]
        if last["role"] == "tool" and "Found tools" not in str(last["content"]):
            return text_reply(f"Answer from {asked}.")
        if asked in offered:
            return call_reply(asked, {"item": "bolts"})
        return call_reply("tool_search", {"query": asked}) if "tool_search" in offered else text_reply("Hi.")

    server.respond, server.overflows = respond, 0
    server.documents["/v1/models"] = {
        "data": [{"id": "other", "max_model_len": 99}, {"id": "m", "max_model_len": CONTEXT}]
    }
    return server


@pytest.mark.parametrize("turns", [8, pytest.param(50, marks=pytest.mark.sweep)])
def test_a_chat_with_64_mcp_tools_lasts(toolwire, small, at, turns):
    pytest.importorskip("toolwire.cli.mcp", reason="needs the extra mcp")
    Path("mcp.json").write_text(
        json.dumps({"mcpServers": {"depot": {"command": sys.executable, "args": ["-c", MANY_TOOLS]}}})
    )
    said = "".join(f"depot_{turn} {'please ' * 50}\n" for turn in range(turns))
    result = toolwire("chat", "--mcp", "mcp.json", "--thread", "t", *at, stdin=said.encode())
    assert result.err == ""
    assert result.out.count("result   bolts: row") == turns
    assert result.out.count("Answer from depot_") == turns
    assert small.overflows == 0
    assert toolwire("threads", "t").out.count("Answer from depot_") == turns


@pytest.fixture
def dump():
    Path("dump.py").write_text(
        'def dump(item: str) -> str:\n    "Dump."\n    return "start " + "数据" * 50_000 + " end"\n'
    )
    return ["--tools", "dump.py", "--thread", "t"]


@pytest.mark.parametrize("is_size_known", [True, False])
def test_a_huge_result_is_cut_to_the_context(toolwire, small, at, dump, is_size_known):
    if not is_size_known:
        small.documents.clear()
    assert toolwire("run", "dump", *dump, *at).out == "Answer from dump.\n"
    assert small.bodies[-1]["messages"][-1]["content"].endswith("数据 end")
    assert [tool["function"]["name"] for tool in small.bodies[-1]["tools"]] == ["dump"]


@pytest.mark.parametrize("is_size_known", [True, False])
def test_a_thread_that_overflowed_goes_on(toolwire, small, at, is_size_known):
    if not is_size_known:
        small.documents.clear()
    assert toolwire("run", "word " * 20_000, "--thread", "t", *at).code == 1
    assert toolwire("run", "Hello", "--thread", "t", *at).out == "Hi.\n"


def test_a_long_turn_keeps_its_question_and_its_newest_rounds(toolwire, small, at, notes):
    rounds = iter(range(30))
    small.respond = lambda body: (
        text_reply("Done.")
        if (number := next(rounds, None)) is None
        else call_reply("note", {"text": f"{number} " * 500})
    )
    assert toolwire("run", "Take notes", "--tools", notes.tools, *at).out == "Done.\n"
    sent = small.bodies[-1]["messages"]
    assert sent[0]["content"] == "Take notes"
    assert sent[-1]["content"].startswith("noted 29")
    assert len(json.dumps(sent)) // 4 < CONTEXT


def test_probe_reads_the_size(toolwire, small, at):
    assert '"max_input_tokens": 8192' in toolwire("probe", "--json", *at).out
