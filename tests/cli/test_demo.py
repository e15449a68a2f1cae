import json
import socket
import subprocess
import sys

import pytest

from tests.support.server import json_answer
from tests.support.streams import call_reply, delta, text_reply


def answers_from_the_result(body):
    last = body["messages"][-1]
    if last["role"] == "tool":
        return text_reply(f"To {json.loads(last['content'])['city']}.")
    return [delta(reasoning_content="Look it up."), *call_reply("get_order", {"number": 1044})]


def test_it_shows_reasoning_call_result_and_answer_in_order(toolwire, server, at):
    server.respond = answers_from_the_result
    result = toolwire("demo", "Where does 1044 go?", *at)
    labels, texts = zip(*(line.split(maxsplit=1) for line in result.out.splitlines() if line), strict=True)
    assert labels == ("model", "question", "thinking", "call", "result", "answer")
    assert result.code == 0
    assert texts[3] == 'get_order {"number": 1044}'
    assert texts[5] == "To Nairobi."


def test_the_connection_is_hidden_from_the_model(toolwire, server, at):
    server.respond = answers_from_the_result
    toolwire("demo", *at)
    offered = [list(tool["function"]["parameters"]["properties"]) for tool in server.bodies[0]["tools"]]
    assert offered == [["number"], ["name"]]


def test_trace_shows_the_guard_and_the_retry(toolwire, server, at):
    server.respond = answers_from_the_result
    shown = toolwire("demo", "--trace", *at).out
    assert all(
        part in shown for part in ("To Nairobi.", "WordGuard", "ToolRetryMiddleware", "wrap_tool_call")
    )


@pytest.mark.parametrize("options", [[], ["--trace"]])
def test_a_model_that_repeats_a_call_is_stopped(toolwire, server, at, options):
    server.respond = lambda body: call_reply("get_order", {"number": 1})
    result = toolwire("demo", *at, *options)
    assert result.code == 1
    assert len(server.bodies) == 3
    assert 'called get_order {"number": 1} 3 times' in result.err


def test_markup_and_escapes_are_shown_as_text(toolwire, server, at):
    server.replies = [
        call_reply("get_product", {"name": "[/x]\x1b[2J"}),
        text_reply("[red]a[/red]\x1b]0;t\x07"),
    ]
    result = toolwire("demo", *at)
    assert "[red]a[/red]\\x1b]0;t\\x07" in result.out
    assert "\x1b" not in result.out + result.err


def the_one_line(result):
    assert result.code in (1, 2)
    (line,) = result.err.splitlines()
    return line


def test_a_missing_key_names_its_variable(toolwire):
    assert "set DEEPSEEK_API_KEY" in the_one_line(toolwire("demo", "--provider", "deepseek", "-m", "m"))


@pytest.mark.sweep
def test_an_unreachable_server_says_to_start_it(toolwire):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        line = the_one_line(toolwire("demo", "--base-url", address, "-m", "m"))
    assert address in line
    assert "Start the server" in line


def test_a_wrong_model_name_says_where_to_look(toolwire, server, at):
    server.replies = [json_answer({"error": {"message": "The model `m` does not exist."}}, 404)]
    assert "Check the model's name" in the_one_line(toolwire("demo", *at))


@pytest.mark.sweep
def test_a_missing_extra_names_the_command():
    without_extra = (
        "import sys; sys.modules.update(torch=None, transformers=None, llguidance=None); "
        "from toolwire.cli.app import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", without_extra, "demo"], capture_output=True, text=True, check=False
    )
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "--extra local" in line
