"""Opt-in: the real Claude Code and Codex edit a file through the gateway. docs/architecture.md says how.

The server leaks and cuts calls, and reports a full context. Each client has only an address, a key and a
model, and its telemetry and update checks are off.
"""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.protocols import stream
from tests.support.server import Answer, json_answer

NODE_FOLDER = os.environ.get("TOOLWIRE_TEST_NODE_FOLDER")
pytestmark = [
    pytest.mark.sweep,
    pytest.mark.skipif(not NODE_FOLDER, reason="needs TOOLWIRE_TEST_NODE_FOLDER"),
]

SUMMARY = "The notes were being edited."
CLAUDE_OFFLINE = (
    *("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL"),
    *("DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_GROWTHBOOK"),
    *("DISABLE_AUTOUPDATER", "DISABLE_UPDATES"),
)
CODEX_SETTINGS = """
model = "{model}"
model_provider = "gateway"
model_providers.gateway = {{ name = "gateway", base_url = "{url}", env_key = "GATEWAY_KEY" }}
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", trace_exporter = "none", metrics_exporter = "none" }}
[features]
apps = false
plugins = false
remote_plugin = false
daemon_auto_start = false
daemon_updates = false
in_app_updates = false
api_key_model_discovery = false
unbounded_connection_retries = false
"""


def text_message(text):
    return Answer([stream("chat", [("text", text)] if text else [])])


def leaks(name, cut=False, **args):
    call = json.dumps({"name": name, "arguments": args})
    return text_message(f"<tool_call>\n{call[:-12]}" if cut else f"<tool_call>\n{call}\n</tool_call>")


def full(read):
    """In vLLM's words."""
    message = (
        f"This model's maximum context length is 65536 tokens. However, you requested {read + 32000} tokens "
        f"({read} in the messages, 32000 in the completion)."
    )
    return json_answer({"error": {"message": message}}, 400)


def run(name, *arguments, folder, **variables):
    return subprocess.run(
        [Path(NODE_FOLDER, "node_modules/.bin", name), *arguments],
        cwd=folder,
        env={"PATH": os.environ["PATH"], "HOME": folder, **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "notes.txt").write_text("old\n")
    return tmp_path / "notes.txt"


def test_claude_code(gateway, server, notes):
    path = str(notes)
    server.replies = [
        text_message(""),
        leaks("Read", cut=True, file_path=path),
        leaks("Read", file_path=path),
        full(40_000),
        leaks("Edit", file_path=path, old_string="old", new_string="new"),
        full(70_000),
        text_message(f"<summary>{SUMMARY}</summary>"),
        leaks("Write", file_path=f"{path}.after", content="after"),
        text_message("Edited."),
    ]
    settings = {
        "ANTHROPIC_BASE_URL": gateway(key="team"),
        "ANTHROPIC_API_KEY": "team",
        "ANTHROPIC_MODEL": "qwen3",
    }
    settings |= dict.fromkeys(CLAUDE_OFFLINE, "1")
    done = run("claude", "-p", "Edit.", "--permission-mode", "acceptEdits", folder=notes.parent, **settings)
    assert done.stdout.strip() == "Edited.", done.stderr
    assert notes.read_text() == "new\n"
    assert server.bodies[4]["max_tokens"] <= 65_536 - 40_000
    assert SUMMARY in str(server.bodies[7]["messages"])
    assert Path(f"{path}.after").read_text() == "after"


def test_codex(gateway, server, notes):
    folder = notes.parent
    server.replies = [
        text_message(""),
        leaks("exec_command", cut=True, cmd="echo new > notes.txt"),
        leaks("exec_command", cmd="echo new > notes.txt"),
        full(70_000),
        text_message(SUMMARY),
        leaks("exec_command", cmd="echo after >> notes.txt"),
        text_message("Edited."),
    ]
    (folder / "config.toml").write_text(CODEX_SETTINGS.format(model="qwen3", url=gateway(key="team")))
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write"]
    first = run(*command, "Edit.", folder=folder, CODEX_HOME=folder, GATEWAY_KEY="team")
    assert "context window" in first.stderr  # Codex ends that turn, and compacts before the next.
    second = run(*command, "resume", "--last", "Go on.", folder=folder, CODEX_HOME=folder, GATEWAY_KEY="team")
    assert second.stdout.strip() == "Edited.", second.stderr
    assert SUMMARY in str(server.bodies[5]["messages"])
    assert notes.read_text() == "new\nafter\n"


def offered(body):
    return {tool["function"]["name"] for tool in body["tools"]}


def test_claude_code_loads_a_tool_by_searching(gateway, server, tmp_path):
    server.replies = [leaks("ToolSearch", query="select:NotebookEdit", max_results=1), text_message("Found.")]
    settings = {"ANTHROPIC_BASE_URL": gateway(), "ANTHROPIC_API_KEY": "none", "ANTHROPIC_MODEL": "qwen3"}
    done = run("claude", "-p", "Find.", folder=tmp_path, **settings, **dict.fromkeys(CLAUDE_OFFLINE, "1"))
    assert done.stdout.strip() == "Found.", done.stderr
    assert offered(server.bodies[1]) - offered(server.bodies[0]) == {"NotebookEdit"}


def test_codex_searches_for_tools_and_patches_with_a_model_that_it_knows(gateway, server, notes):
    patch = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-old\n+new\n*** End Patch\n"
    server.replies = [
        leaks("tool_search", query="spawn agent"),
        leaks("apply_patch", input=patch),
        text_message("Edited."),
    ]
    (notes.parent / "config.toml").write_text(CODEX_SETTINGS.format(model="gpt-5.5", url=gateway()))
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Edit."]
    done = run(*command, folder=notes.parent, CODEX_HOME=notes.parent, GATEWAY_KEY="none")
    assert done.stdout.strip() == "Edited.", done.stderr
    assert offered(server.bodies[1]) > offered(server.bodies[0])
    assert notes.read_text() == "new\n"
