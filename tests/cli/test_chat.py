"""`toolwire chat` in a real terminal."""

import os
import signal
import sys
import threading

import pytest

from tests.support.server import Answer
from tests.support.streams import call_reply, delta, events, text_reply

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.sweep  # Each starts a process.

SLOW_TOOL = '''
import time


def wait() -> str:
    """Wait."""
    print("waiting", flush=True)
    time.sleep(600)
'''


def obey_ctrl_c():
    """Tests that run as a shell's background job ignore SIGINT, and their children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def chat(at):
    started = []

    def start(*options):
        arguments = ["-m", "toolwire", "chat", *at, *map(str, options)]
        environment = {**os.environ, "TERM": "xterm"}
        started.append(
            pexpect.spawn(
                sys.executable,
                arguments,
                env=environment,
                encoding="utf-8",
                timeout=60,
                preexec_fn=obey_ctrl_c,
            )
        )
        return started[-1]

    yield start
    for terminal in started:
        terminal.close(force=True)


def say(terminal, text):
    terminal.expect_exact("you      ")
    terminal.sendline(text)


def decide(terminal, choice):
    terminal.expect_exact("[r]eject: ")
    terminal.sendline(choice)


def leave(terminal):
    terminal.expect_exact("you      ")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    terminal.close()
    return terminal.exitstatus


def test_calls_are_approved_edited_and_rejected(chat, server, notes):
    for text in ("one", "two", "three"):
        server.replies += [call_reply("note", {"text": text}), text_reply("Done.")]
    terminal = chat("--tools", notes.tools, "--approve", "note")
    say(terminal, "First")
    terminal.expect_exact('Run "note" with {"text": "one"}?')
    assert notes.written() == []
    decide(terminal, "")
    decide(terminal, "a")
    say(terminal, "Second")
    decide(terminal, "e")
    terminal.expect_exact("as JSON: ")
    terminal.sendline('{"text": "2"}')
    say(terminal, "Third")
    decide(terminal, "r")
    assert leave(terminal) == 0
    assert notes.written() == ["one", "2"]
    assert len(server.bodies) == 6


def test_an_approval_that_was_left_open_is_asked_again(chat, server, notes):
    server.replies = [call_reply("note", {"text": "one"}), text_reply("Done.")]
    options = ("--tools", notes.tools, "--approve", "note", "--thread", "t")
    first = chat(*options)
    say(first, "Go")
    first.expect_exact("[r]eject: ")
    first.sendeof()
    first.expect(pexpect.EOF)
    second = chat(*options)
    decide(second, "a")
    assert leave(second) == 0
    assert notes.written() == ["one"]


def test_ctrl_c_stops_a_reply_and_the_thread_goes_on(chat, server):
    released = threading.Event()

    def stalls():
        yield events([delta(content="Let me see")], done=False)
        released.wait(60)

    server.replies = [Answer(stalls()), text_reply("\x1b[2J[bold]Here.")]
    terminal = chat()
    say(terminal, "First")
    terminal.expect_exact("Let me see")
    terminal.sendintr()
    terminal.expect_exact("Stopped.")
    released.set()
    say(terminal, "Second")
    terminal.expect_exact("\\x1b[2J[bold]Here.")
    assert leave(terminal) == 0
    assert [message["content"] for message in server.bodies[1]["messages"]] == ["First", "Second"]


def test_ctrl_c_during_a_tool_leaves_its_call_answered_and_can_leave_it_behind(chat, server, tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TOOL)
    server.replies = [call_reply("wait", {}), text_reply("Here.")]
    terminal = chat("--tools", "slow.py")
    say(terminal, "First")
    terminal.expect_exact("waiting")
    terminal.sendintr()
    terminal.expect_exact("Stopped.")
    say(terminal, "Second")
    terminal.expect_exact("Here.")
    say(terminal, "/exit")
    terminal.expect_exact("still running")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    assert [message["role"] for message in server.bodies[1]["messages"]] == [
        "user",
        "assistant",
        "tool",
        "user",
    ]
