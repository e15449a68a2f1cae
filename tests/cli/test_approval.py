from pathlib import Path

import pytest

from tests.support.streams import call_reply, delta, part, text_reply

APPROVERS = """
from langchain.agents.middleware import HumanInTheLoopMiddleware as Ask

other = Ask({"wave": True})
per_call = Ask({"note": True, "fail": True}, interrupt_mode="per_call")
no_edits = Ask({"note": {"allowed_decisions": ["approve", "reject"]}})
only_respond = Ask({"note": {"allowed_decisions": ["respond"]}})
"""
MORE_TOOLS = '''

def wave() -> str:
    """Wave."""
    return "waved"


def fail() -> str:
    """Note, and fail."""
    note("tried")
    raise RuntimeError("no")
'''
TWO_CALLS = [part(0, "a", "note", '{"text": "milk"}'), part(1, "b", "wave", "{}"), delta("tool_calls")]


@pytest.fixture
def command(toolwire, server, at, notes):
    Path("approvers.py").write_text(APPROVERS)
    notes.tools.write_text(notes.tools.read_text() + MORE_TOOLS)
    server.replies = [TWO_CALLS, text_reply("Done.")]
    return lambda *words, **options: toolwire(*words, "--tools", notes.tools, "--thread", "t", *at, **options)


def own(name):
    return ["--middleware", f"approvers.py:{name}"]


@pytest.mark.parametrize("decision", ["approve", pytest.param("reject", marks=pytest.mark.sweep)])
@pytest.mark.parametrize("options", [own("other"), own("per_call"), own("no_edits"), ["--approve", "wave"]])
def test_options_that_change_which_calls_need_approval_are_refused(command, notes, options, decision):
    assert command("run", "Go", "--approve", "note").code == 3
    refused = command("run", "--decide", decision, *options)
    assert refused.code == 2
    assert ("that it paused with" in refused.err) is True
    assert command("run", "--decide", "reject").out == "Done.\n"
    assert notes.written() == []


@pytest.mark.parametrize(("decision", "written"), [("approve", ["milk"]), ("reject", [])])
@pytest.mark.parametrize("approver", ["per_call", "no_edits"])
@pytest.mark.parametrize("loaded_again", [pytest.param(True, marks=pytest.mark.sweep), False])
def test_a_pause_of_the_users_middleware_is_decided(
    command, notes, approver, loaded_again, decision, written
):
    assert command("run", "Go", *own(approver)).code == 3
    decided = command("run", "--decide", decision, *(own(approver) if loaded_again else ()))
    assert decided.out == "Done.\n"
    assert notes.written() == written


def test_only_the_allowed_decisions_are_offered(command, notes):
    result = command("chat", *own("no_edits"), stdin=b"Go\ne\na\n")
    assert result.err.count("[a]pprove or [r]eject: ") == 2
    assert notes.written() == ["milk"]


def test_a_person_can_answer_for_a_tool_that_may_not_run(command, server, notes):
    command("run", "Go", *own("only_respond"))
    assert command("run", "--decide", "approve", *own("only_respond")).code == 2
    command("chat", *own("only_respond"), stdin=b"a\nw\nby hand\n")
    assert server.bodies[-1]["messages"][-2]["content"] == "by hand"
    assert notes.written() == []


def test_an_approval_is_not_followed_again_after_its_tool_failed(command, server, notes):
    server.replies[0] = call_reply("fail", {})
    command("run", "Go", *own("per_call"))
    assert command("run", "--decide", "approve", *own("per_call")).out == "Done.\n"
    assert command("run", "--decide", "reject", *own("per_call")).code == 2
    assert notes.written() == ["tried"]


@pytest.mark.parametrize("first", [["--approve", "note"], ["--approve", "n*"], own("no_edits")])
@pytest.mark.parametrize("later", [[], ["--approve", "wave"]])
def test_a_thread_remembers_what_needs_approval(command, server, notes, database, first, later):
    server.replies = [text_reply("Hi."), call_reply("note", {"text": "milk"})]
    command("run", "Hello", *first)
    assert command("run", "Go", *later).code == 3
    assert notes.written() == []


def test_a_decision_leaves_the_other_tools_watched(command, server, notes):
    server.replies = [call_reply("wave", {}), call_reply("note", {"text": "milk"})]
    command("run", "Go", "--approve", "*")
    assert command("run", "--decide", "approve").code == 3
    assert notes.written() == []


def test_no_approve_lifts_a_rule_for_good(command, server, notes):
    server.replies = [
        text_reply("Hi."),
        text_reply("Hi."),
        call_reply("note", {"text": "milk"}),
        call_reply("wave", {}),
    ]
    command("run", "Hello", "--approve", "*")
    command("run", "Hello", "--no-approve", "note")
    assert command("run", "Go", "--json").json["waiting"] == [{"name": "wave", "args": {}}]
    assert notes.written() == ["milk"]


def test_middleware_that_drops_a_remembered_rule_is_refused(command, server):
    server.replies = [text_reply("Hi.")]
    command("run", "Hello", "--approve", "note")
    assert "--no-approve note" in command("run", "Go", *own("other")).err


def test_a_thread_remembers_its_system_prompt_until_it_is_changed(command, server):
    server.replies = [call_reply("wave", {}), *[text_reply("Hi.")] * 5]
    command("run", "Go", "--system", "Be French.", "--approve", "wave")
    command("run", "--decide", "approve")
    for options in (["--system", "Be Dutch."], [], ["--system", ""], []):
        command("run", "Go", *options)
    first = [body["messages"][0]["content"] for body in server.bodies]
    assert first == ["Be French.", "Be French.", "Be Dutch.", "Be Dutch.", "Go", "Go"]


def test_chat_lists_its_commands_and_tools_without_asking_the_model(command, server):
    shown = command("chat", "--approve", "note", stdin=b"/help\n/tools\n").out
    assert "/tools   list the tools" in shown
    assert "note (needs approval): Write a note down.\nwave: Wave." in shown
    assert server.bodies == []
