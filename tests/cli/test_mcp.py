"""`--mcp`, with real servers."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.server import json_answer
from tests.support.streams import call_reply, text_reply

read_servers = pytest.importorskip("toolwire.cli.mcp", reason="needs the extra mcp").read_servers
# Imported now, because the SDK keeps the sys.stderr that it first sees, and a test's own has no descriptor.
pytest.importorskip("mcp", reason="needs the extra mcp")

SCRIPT = str(Path(__file__).with_name("mcp_server.py"))
NOTES = {"command": sys.executable, "args": [SCRIPT]}


def config(**servers):
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return ["--mcp", "mcp.json"]


def are_running():
    def is_running(pid):
        with suppress(ProcessLookupError):
            os.kill(pid, 0)
            return True
        return False

    return [is_running(int(file.stem)) for file in Path().glob("*.pid")]


def test_one_server_takes_every_call_and_its_faults_are_results(toolwire, server, at, monkeypatch):
    monkeypatch.setenv("WHO", "Ann")
    calls = [("jot", {"text": "a"}), ("jot", {"text": "b"}), ("fail", {}), ("snapshot", {}), ("crash", {})]
    server.replies = [*(call_reply(*own) for own in [*calls, calls[0]]), text_reply("Done.")]
    result = toolwire("run", "Go", "--json", *config(notes=NOTES | {"env": {"OWNER": "${WHO}"}}), *at)

    first, second, failed, media, crashed, after = (call["result"] for call in result.json["tool_calls"])
    assert first == "note 1 for Ann"
    assert second == "note 2 for Ann"
    assert ("out of ink" in failed) is True
    assert media == "[image/png] [audio/wav left out]"
    assert all(own.startswith("The MCP server 'notes' failed") for own in (crashed, after))
    assert ("result   [image/png]" in result.err) is True
    assert ("\x1b" in result.err) is False


@pytest.mark.sweep
def test_approval_works_and_the_server_ends_with_the_command(toolwire, server, at, notes):
    server.replies = [call_reply("jot", {"text": "a"}), text_reply("No."), call_reply("jot", {"text": "b"})]
    server.replies.append(text_reply("Yes."))
    toolwire("chat", "--approve", "jot", *config(notes=NOTES), *at, stdin=b"One\nr\nTwo\na\n")
    assert notes.written() == ["b"]
    assert are_running() == [False]


@pytest.mark.sweep
def test_a_paused_call_is_decided_by_a_later_command(toolwire, server, at, notes):
    server.replies = [call_reply("home_jot", {"text": "a"}), text_reply("Done.")]
    options = ["--thread", "t", *config(home=NOTES, work=NOTES), *at]
    assert toolwire("run", "Go", "--approve", "home_jot", *options).code == 3
    assert notes.written() == []
    assert toolwire("run", "--decide", "approve", *options).out == "Done.\n"
    assert notes.written() == ["a"]
    assert {"home_jot", "work_jot"} < {tool["function"]["name"] for tool in server.bodies[0]["tools"]}
    assert are_running() == [False] * 4


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"command": "./no-such-program"}, "no-such-program"),
        ({"command": sys.executable, "args": ["-c", "exit('set TOKEN first')"]}, "set TOKEN first"),
        ({"url": "SERVER"}, "HTTP 401"),
    ],
)
def test_a_server_that_fails_to_start_is_named(toolwire, server, at, entry, cause):
    server.respond = lambda body: json_answer({}, 401)
    entry = {"url": f"{server.url}?key=hunter2"} if "url" in entry else entry
    silent = {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}
    result = toolwire("run", "Go", *config(silent=silent, broken=entry), *at)
    assert result.code == 1
    assert len(result.err.splitlines()) == 1
    assert ("hunter2" in result.err) is False
    assert "'broken' did not start" in result.err and cause in result.err


@pytest.mark.sweep
@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_a_server_at_a_url(toolwire, server, at, transport, path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server.replies = [call_reply("jot", {"text": "a"}), call_reply("crash", {}), text_reply("Done.")]
    with subprocess.Popen(
        [sys.executable, SCRIPT], env={"PORT": str(port), "TRANSPORT": transport}
    ) as remote:
        try:
            while remote.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.1)
            result = toolwire(
                "run", "Go", "--json", *config(far={"url": f"http://127.0.0.1:{port}/{path}"}), *at
            )
        finally:
            remote.kill()
    noted, crashed = (call["result"] for call in result.json["tool_calls"])
    assert noted == "note 1 for None"
    assert crashed.startswith("The MCP server 'far' failed") is True


@pytest.mark.sweep
@pytest.mark.parametrize("words", [["run", "Go"], ["chat"]])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_even_a_server_that_ignores_its_input_closing(server, at, words, number):
    if (words, number) == (["chat"], signal.SIGINT):
        pytest.skip("Ctrl+C does not end a chat")
    asked, released = threading.Event(), threading.Event()
    server.respond = lambda body: (asked.set(), released.wait(60), text_reply("Late."))[-1]
    command = [sys.executable, "-m", "toolwire", *words, *config(notes=NOTES | {"env": {"STUBBORN": 1}}), *at]
    # A shell's background job ignores SIGINT, and its children would too.
    options = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as process:
        assert process.stdout.readline() if words == ["chat"] else asked.wait(60)
        process.send_signal(number)
        assert process.wait(60) == (130 if number == signal.SIGINT else -number)
    released.set()
    assert are_running() == [False]


def test_a_file_as_editors_save_it(monkeypatch):
    monkeypatch.setenv("TOKEN", "abc")
    text = """{ // copied from an editor
      "servers": {
        "local": {"type": "stdio", "command": "run", "args": ["${PORT_NOT_SET:-80}", 7],
                  "env": {"ON": true},},
        /* remote */ "far": {"type": "streamableHttp", "serverUrl": "http://127.0.0.1//mcp",
                "headers": {"Authorization": "Bearer ${env:TOKEN}"}, "autoApprove": [], "args": null},
        "off": {"disabled": true, "command": "${NOT_SET}"},
      },
    }"""
    Path("mcp.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    local, far = read_servers([Path("mcp.json")]).values()
    assert local.command == "run"
    assert local.args == ["80", "7"]
    assert local.env == {"ON": "true"}
    assert far.transport == "http"
    assert far.url == "http://127.0.0.1//mcp"
    assert far.headers == {"Authorization": "Bearer abc"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "mcp.json is not JSON"),
        ('{\n"mcpServers": }', "line 2"),
        ("[]", 'no "mcpServers"'),
        ('{"mcpServers": {"a": "run"}}', "'a' in mcp.json has to be an object"),
        ('{"mcpServers": {"a": {}}}', 'either "command" or "url"'),
        ('{"mcpServers": {"a": {"command": "x", "args": "-y"}}}', "at args"),
        ('{"mcpServers": {"a": {"url": "x", "type": "pigeon"}}}', "at type"),
        ('{"mcpServers": {"a": {"command": "${NOT_SET}"}}}', "uses ${NOT_SET}"),
        ('{"mcpServers": {"a": {"command": "x", "disabledTools": "jot"}}}', "at disabledTools"),
        ('{"mcpServers": {"a": {"command": "x", "toolFilter": {"deny": ["jot"]}}}}', 'has "toolFilter"'),
        ('{"mcpServers": {"a": {"command": "x"}}, "excludeTools": ["jot"]}', 'has "excludeTools"'),
        ('{"mcpServers": {"a": {"command": "x"}}, "mcp": {"excluded": ["a"]}}', 'has "mcp.excluded"'),
        ('{"mcpServers": {"a": {"command": "x", "envFile": "gone.env"}}}', "Cannot read gone.env"),
        ('{"mcpServers": {"a": {"url": "x", "headers": {"MCP-Protocol-Version": "2099"}}}}', "2025-06-18"),
    ],
)
def test_a_mistake_in_the_file_is_named(toolwire, at, text, cause):
    Path("mcp.json").write_text(text)
    result = toolwire("run", "Go", "--mcp", "mcp.json", *at)
    assert result.code == 2, result.err
    assert (cause in result.err) is True, result.err


@pytest.mark.parametrize(
    ("lists", "offered"),
    [
        ({"disabledTools": ["jot"]}, ["jog", "fail"]),
        ({"disabledTools": [], "excludeTools": ["jo*"]}, ["fail"]),
        ({"includeTools": ["jot", "jog"], "disabled_tools": ["jog"]}, ["jot"]),
        ({"tools": ["*"], "alwaysAllow": ["jot"], "toolTimeout": 5}, ["jot", "jog", "fail"]),
        ({"enabledTools": []}, []),
    ],
)
def test_lists_of_tools_are_read(lists, offered):
    config(notes=NOTES | lists)
    assert list(filter(read_servers([Path("mcp.json")])["notes"].offers, ["jot", "jog", "fail"])) == offered


def test_a_disabled_tool_is_not_offered_and_the_env_file_is_read(toolwire, server, at):
    Path("notes.env").write_text("# whose\nexport OWNER='Ann Lee'\nPORT=wrong\n")
    entry = {
        "disabledTools": ["crash", "fail"],
        "envFile": "${workspaceFolder}/notes.env",
        "env": {"PORT": 0},
    }
    server.replies = [call_reply("jot", {"text": "a"}), text_reply("Done.")]
    result = toolwire("run", "Go", "--json", *config(notes=NOTES | entry), *at)
    assert [tool["function"]["name"] for tool in server.bodies[0]["tools"]] == ["jot", "snapshot"]
    assert result.json["tool_calls"][0]["result"] == "note 1 for Ann Lee"


@pytest.mark.sweep
def test_approval_follows_a_tool_that_gets_its_servers_prefix(toolwire, server, at):
    server.replies = [text_reply("Hi."), call_reply("home_jot", {"text": "a"})]
    toolwire("run", "Hello", "--thread", "t", "--approve", "jot", *config(home=NOTES), *at)
    assert toolwire("run", "Go", "--thread", "t", *config(home=NOTES, work=NOTES), *at).code == 3


@pytest.mark.parametrize(
    "answer",
    [
        {"error": {"code": -32601, "message": "No such method"}},
        {
            "result": {
                "protocolVersion": "2099",
                "capabilities": {},
                "serverInfo": {"name": "n", "version": "1"},
            }
        },
    ],
)
def test_a_server_of_another_mcp_version_is_named(toolwire, at, answer):
    reply = f"{answer} | dict(jsonrpc='2.0', id=json.loads(input())['id'])"
    program = f"import json; print(json.dumps({reply})); input()"
    result = toolwire("run", "Go", *config(new={"command": sys.executable, "args": ["-uc", program]}), *at)
    assert "'new' did not start: it speaks none of the MCP versions" in result.err
