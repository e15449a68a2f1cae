from pathlib import Path

from tests.support.streams import call_reply, text_reply


def test_a_loop_is_stopped(toolwire, server, at, notes):
    server.respond = lambda body: call_reply("note", {"text": "milk"})
    result = toolwire("run", "Go", "--tools", notes.tools, *at)
    assert result.code == 1
    assert len(notes.written()) == 50
    assert "stuck in a loop" in result.err


def test_a_huge_result_is_shortened(toolwire, server, at, notes):
    server.replies = [call_reply("note", {"text": "x" * 40_000}), text_reply("Done.")]
    toolwire("run", "Go", "--tools", notes.tools, *at)
    assert "10,006 of this result's" in server.bodies[1]["messages"][-1]["content"]


def test_the_users_own_settings_win(toolwire, server, at, notes):
    Path("own.py").write_text("from toolwire.middleware import LoopGuard\nguard = LoopGuard(stop_at=7)\n")
    server.respond = lambda body: call_reply("note", {"text": "milk"})
    toolwire("run", "Go", "--tools", notes.tools, "--middleware", "own.py", *at)
    assert len(notes.written()) == 7


def test_a_tools_exception_goes_to_the_model(toolwire, server, at):
    Path("files.py").write_text('def read(path: str) -> str:\n    "Read."\n    return open(path).read()\n')
    server.replies = [call_reply("read", {"path": "missing.txt"}), text_reply("It is gone.")]
    assert toolwire("run", "Go", "--tools", "files.py", *at).out == "It is gone.\n"
    assert "FileNotFoundError" in server.bodies[1]["messages"][-1]["content"]
