"""`toolwire compare`: recorded requests on other models, and a report on the recording itself."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from functools import partial

import httpx2
import pytest

from tests.support.gateway import serving
from tests.support.server import Answer, json_answer
from tests.support.stacks import calling, ours, script, text
from tests.support.streams import call_reply, delta, events, schema, text_reply
from toolwire import ChatToolwire, InvalidToolCallsError, ToolwireError
from toolwire.core.providers.tools import legal_argument_names
from toolwire.core.tools import read_tools
from toolwire.gateway import create_app
from toolwire.testing import record, replay

READ = schema("db.read", ["path"], path="string")
COUNTS = ("clean", "repaired", "asked_again", "failed")
RIGHT, WRONG = calling("db.read", path="a"), calling("db.read", path=[])
HISTORY = [
    ("system", "Be brief."),
    ("user", "Read b."),
    {"role": "assistant", "tool_calls": [{"id": c, "name": "db.read", "args": {"path": c}} for c in "bc"]},
    *({"role": "tool", "tool_call_id": c, "content": f"Text of {c}."} for c in "bc"),
]


def models_file(tmp_path, url, **settings):
    built = (
        f"{name!r}: ChatToolwire(**{ {'model': name, 'base_url': url, 'max_retries': 0} | own!r})"
        for name, own in settings.items()
    )
    (tmp_path / "candidates.py").write_text(
        f"from toolwire import ChatToolwire\nmodels = {{{', '.join(built)}}}"
    )
    return str(tmp_path / "candidates.py")


def report(toolwire, *words):
    result = toolwire("compare", *map(str, words), "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)["models"]


@pytest.fixture
def day(server, tmp_path):
    """Two requests with a right call each."""
    script(server, RIGHT)
    model = ours(server, "old", http_client=record(tmp_path / "day.jsonl")).bind_tools([READ])
    model.batch(["Read a.", "Read it."])
    return tmp_path / "day.jsonl"


@pytest.mark.parametrize(
    "settings",
    [{"api": api} for api in ("chat", "responses", "messages", "ollama")]
    + [{"provider": "lmstudio"}, {"provider": "deepseek"}],
    ids=lambda settings: next(iter(settings.values())),
)
def test_a_recording_is_reported_on_as_it_went(toolwire, server, tmp_path, settings):
    model = ours(server, "qwen3", http_client=record(tmp_path / "day"), **settings).bind_tools([READ])
    leak = text('<tool_call>{"name": "db.read", "arguments": {"path": "a"}}</tool_call>')
    for number, replies in enumerate([[RIGHT], [text("No.")], [leak], [WRONG, RIGHT], [[], RIGHT]]):
        script(server, *replies)
        model.invoke(f"Question {number}")
    script(server, WRONG)
    with pytest.raises(InvalidToolCallsError):
        model.invoke("Last")
    requests = len(server.bodies)
    found = report(toolwire, tmp_path / "day")["qwen3"]
    assert [found[name] for name in COUNTS] == [2, 1, 2, 1]
    assert (found["input_tokens"], len(server.bodies)) == (50, requests)
    worst = found["failures"][0]
    assert (worst["tool"], worst["cause"], worst["count"]) == ("db.read", "wrong_argument", 4)


def test_a_report_reads_a_reply_as_the_live_turn_did(toolwire, server, tmp_path):
    def recorded(model, tool, *replies, **settings):
        server.replies = list(replies)
        client = record(tmp_path / "day")
        return ours(server, model, http_client=client, **settings).bind_tools([tool]).invoke("Go.")

    # The reply names a closed model, so markup in its text is no call.
    markup = '<tool_call>{"name": "db.read", "arguments": {"path": "a"}}</tool_call>'
    by_gpt = [chunk | {"model": "gpt-5"} for chunk in text_reply(markup)]
    assert recorded("deployment", READ, by_gpt).text == markup
    # The server could not parse its own model's call.
    unparsed = json_answer({"error": "error parsing tool call"}, 500)
    assert recorded("local", READ, unparsed, call_reply("db.read", '{"path": "a"}')).tool_calls
    # An argument goes out under a name that the provider takes, and comes back under it.
    query = schema("query", ["$filter"], **{"$filter": "string"})
    (sent_as,) = legal_argument_names(read_tools([query])).values()
    script(server, calling("query", **{sent_as: "x"}))
    claude = ours(server, "claude-x", provider="anthropic", http_client=record(tmp_path / "day"))
    assert claude.bind_tools([query]).invoke("Go.").tool_calls[0]["args"] == {"$filter": "x"}

    found = report(toolwire, tmp_path / "day")
    assert (found["deployment"]["clean"], found["claude-x"]["clean"], found["local"]["asked_again"]) == (
        1,
        1,
        1,
    )


@pytest.mark.parametrize("way", ["record", "record, async", "gateway"])
@pytest.mark.parametrize("kind", ["connection", "timeout"])
def test_a_request_that_gets_no_response_is_a_recorded_failure(toolwire, tmp_path, way, kind):
    day = tmp_path / "day"
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if kind == "timeout":
            silent.listen()
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/v1"
        model = partial(
            ChatToolwire, model="m", base_url=url, api_key="sk-secret-1234", timeout=0.2, max_retries=0
        )
        if way == "gateway":
            with serving(create_app(model(), record=day)) as gateway:
                body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
                assert httpx2.post(f"{gateway}/chat/completions", json=body).status_code >= 500
        else:
            recorded = model(http_client=record(day))
            with pytest.raises(ToolwireError):
                recorded.invoke("Hi") if way == "record" else asyncio.run(recorded.ainvoke("Hi"))
    assert day.read_text().count("\n") == 1
    assert "sk-secret" not in day.read_text()
    found = report(toolwire, day)["m"]
    assert (found["failed"], found["failures"][0]["cause"]) == (1, "request_failed")
    assert json.loads(toolwire("parse", str(day)).out)["status"] == 0
    with pytest.raises(ToolwireError) as replayed:
        replay(day).invoke("Hi")
    assert replayed.value.kind == kind


def test_a_retry_and_a_refusal_of_tools_belong_to_their_turn(toolwire, server, tmp_path):
    call = '<tool_call>{"name": "db.read", "arguments": {"path": "a"}}</tool_call>'
    refusal = json_answer({"error": "m does not support tools"}, 400)
    server.replies = [
        json_answer({"error": "busy"}, 503),
        refusal,
        text_reply(call),
        json_answer({"error": "no"}, 401),
    ]
    model = ours(server, "m", http_client=record(tmp_path / "day")).model_copy(update={"max_retries": 1})
    with pytest.warns(UserWarning, match="takes no tools"):
        model.bind_tools([READ]).invoke("One")
    with pytest.raises(ToolwireError):
        model.invoke("Two")
    assert [report(toolwire, tmp_path / "day")["m"][name] for name in COUNTS] == [1, 0, 0, 1]


@pytest.mark.parametrize(
    "recorded",
    [{"api": api} for api in ("chat", "responses", "messages", "ollama")] + [{"format": "hermes"}],
    ids=str,
)
def test_each_model_gets_the_first_try_in_its_own_protocol(toolwire, server, tmp_path, recorded):
    script(server, WRONG, RIGHT)
    ours(server, "old", http_client=record(tmp_path / "day"), **recorded).bind_tools([READ]).invoke(HISTORY)
    sent = script(server, RIGHT)
    ours(server, "new").bind_tools([READ]).invoke(HISTORY)
    found = report(
        toolwire,
        tmp_path / "day",
        "--models",
        models_file(tmp_path, server.url, new={}, other={"api": "messages"}),
    )
    assert [(row["clean"], row["same_tools"]) for row in found.values()] == [(1, 1), (1, 1)]
    direct, compared, _ = sent
    assert (compared["messages"], compared["tools"]) == (direct["messages"], direct["tools"])


def test_a_server_that_is_down_fails_only_its_own_row_and_the_threshold(toolwire, server, day, tmp_path):
    server.respond = lambda body: (
        json_answer({"error": "Wrong key."}, 401) if body["model"] == "down" else text_reply("No.")
    )
    words = (day, "--models", models_file(tmp_path, server.url, down={}, up={}), "--samples", 20)
    found = report(toolwire, *words)
    assert (found["down"]["failed"], found["up"]["clean"], found["up"]["same_tools"]) == (40, 40, 0)
    assert sum(body["model"] == "down" for body in server.bodies) < 10
    low, high = found["up"]["intervals"]["clean"]
    assert (round(low, 2), high) == (0.34, 1)  # Two requests, however many samples.
    result = toolwire("compare", *map(str, words), "--min-success", "0.9")
    assert result.code == 1 and "Sending 80 requests" in result.err
    assert "100% (34-100)" in result.out and "Wrong key." in result.out


def test_known_costs_are_added_up(toolwire, server, day, tmp_path):
    usage = {"prompt_tokens": 1_000_000, "completion_tokens": 0}
    server.respond = lambda body: [
        *text_reply("Hi."),
        {**delta(), "usage": usage | {"cost": 0.25} if body["model"] == "told" else usage},
    ]
    listed = {"gpt-4o-mini": {"provider": "openai", "api_key": "k"}}
    found = report(toolwire, day, "--models", models_file(tmp_path, server.url, told={}, own={}, **listed))
    assert [row["cost"] for row in found.values()] == [0.5, None, pytest.approx(0.3)]


def test_ctrl_c_prints_what_there_is_and_few_requests_run_at_once(server, day, tmp_path):
    released, waiting = threading.Event(), threading.Semaphore(0)

    def hangs():
        waiting.release()
        released.wait(60)
        yield events(text_reply("Late."))

    server.respond = lambda body: (
        call_reply("db.read", {"path": "a"}) if body["model"] == "quick" else Answer(hangs())
    )
    models = models_file(tmp_path, server.url, quick={}, slow={})
    words = ["compare", day, "--models", models, "--samples", "5", "--concurrency", "2", "--json"]
    # A shell's background job ignores SIGINT, and its children would too.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [sys.executable, "-m", "toolwire", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, preexec_fn=restore) as process:  # noqa: PLW1509
        assert (
            waiting.acquire(timeout=60) and waiting.acquire(timeout=60) and not waiting.acquire(timeout=0.2)
        )
        process.send_signal(signal.SIGINT)
        found = json.loads(process.communicate(timeout=60)[0])
    released.set()
    assert (process.returncode, found["complete"]) == (130, False)
    assert [row["samples"] for row in found["models"].values()] == [10, 0]


def saved_as(kind, day):
    entries = [json.loads(line) for line in day.read_text().splitlines()]
    return {
        "sorted and extra keys": "\n".join(json.dumps(entry | {"a": 1}, sort_keys=True) for entry in entries),
        "an array": json.dumps(entries),
        "an indented array": json.dumps(entries, indent=2),
        "indented objects": "\n".join(json.dumps(entry, indent=2) for entry in entries),
        "Windows": "\ufeff" + day.read_text().replace("\n", "\r\n\r\n"),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["sorted and extra keys", "an array", "an indented array", "indented objects", "Windows"]
)
def test_a_recording_is_read_as_people_keep_it(toolwire, day, kind, monkeypatch):
    monkeypatch.setattr("toolwire.recording.file._BLOCK_CHARS", 7)
    expected, parsed = report(toolwire, day), toolwire("parse", str(day)).out
    day.write_text(saved_as(kind, day), encoding="utf-8", newline="")
    assert report(toolwire, day) == expected
    assert toolwire("parse", str(day)).out == parsed


@pytest.mark.parametrize("command", ["parse", "compare"])
def test_a_command_warns_of_a_last_line_that_is_cut_inside_a_character(day, command):
    data = day.read_bytes().replace(b"Read", "😀".encode())
    day.write_bytes(data[: data.rindex("😀".encode()) + 2])
    done = subprocess.run(
        [sys.executable, "-m", "toolwire", command, day], capture_output=True, text=True, check=True
    )
    assert done.stdout
    assert done.stderr == f"warning: {day}, line 2: the last entry is cut off, and is left out.\n"


def test_a_last_line_that_is_cut_anywhere_is_left_out(day):
    from toolwire.recording.file import read_file

    first, last = day.read_bytes().replace(b"Read", "Lïs 😀".encode()).splitlines(keepends=True)
    for end in range(1, len(last) - 1):
        day.write_bytes(first + last[:end])
        with pytest.warns(UserWarning, match="line 2: the last entry is cut off"):
            assert len(list(read_file(day))) == 1


@pytest.mark.parametrize(
    "stray", ["Some notes", '{"url": "cut', '{"a": 1}', "7", '{"toolwire_recording": 1, "url": 1}']
)
def test_anything_else_is_named_with_its_line(toolwire, day, stray):
    first, last = day.read_text().splitlines()
    day.write_text(f"{first}\n\n{stray}\n{last}\n")
    result = toolwire("compare", str(day))
    assert result.code == 2 and "line 3" in result.err
