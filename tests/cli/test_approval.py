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
    assert command("run", "--decide", "approve", *own("per_call")).code == 1
    assert command("run", "--decide", "reject", *own("per_call")).code == 2
    assert command("run", "Go on", *own("per_call")).out == "Done.\n"
    assert notes.written() == ["tried"]
