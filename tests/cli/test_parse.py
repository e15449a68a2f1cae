import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.protocols import APIS, document, stream
from tests.support.streams import TOOLS, call_reply, delta, events
from toolwire import ChatToolwire
from toolwire.testing import record

CHUNKS = [delta(content="好的"), *call_reply("book", {"room": "海景"})]
STREAM = events(CHUNKS)
TEXT = '好的\n<tool_call>\n{"name": "book", "arguments": {"room": "海景"}}\n</tool_call>\n'.encode()
HEAD = b"HTTP/1.1 100 Continue\r\n\r\nHTTP/2 200 \r\ncontent-type: text/event-stream\r\n\r\n"
WAYS_TO_SAVE = {
    "clean": lambda data: data,
    "byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n\n" + data.replace(b"\n", b"\n\n") + b"\n",
    "no blank lines": lambda data: data.replace(b"\n\n", b"\n").rstrip(),
    "curl -i": lambda data: HEAD + data,
    "curl -i, with doubled line ends": lambda data: (HEAD + data).replace(b"\r\n", b"\r\r\n"),
    "curl -i, with no blank line": lambda data: b"HTTP/1.1 200 OK\nx.trace-id: 7\n" + data,
    "all at once": lambda data: b"\xef\xbb\xbf\r\n" + HEAD + data.replace(b"\n", b"\r\n"),
}
CALL = {"id": "c", "function": {"name": "book", "arguments": '{"room": "海景"}'}}
COMPLETION = {
    "request_id": "r",
    "choices": [{"message": {"content": "好的", "tool_calls": [CALL]}, "finish_reason": "tool_calls"}],
}
SHAPES = {
    "a completion": json.dumps(COMPLETION).encode(),
    "an indented completion": json.dumps(COMPLETION, indent=2).encode(),
    "events": STREAM,
    "JSON lines": "".join(json.dumps(chunk) + "\n" for chunk in CHUNKS).encode(),
    "a JSON list": json.dumps(CHUNKS, indent=2).encode(),
    "text": TEXT,
}


def calls(reply):
    return [(call["name"], call["args"]) for call in reply["tool_calls"]]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_a_file_gives_the_same_reply_however_it_was_saved(toolwire, shape, way):
    Path("saved").write_bytes(WAYS_TO_SAVE[way](SHAPES[shape]))
    reply = toolwire("parse", "saved").json
    assert reply["content"].strip() == "好的"
    assert calls(reply) == [("book", {"room": "海景"})]


def test_standard_input_is_the_default_and_non_ascii_stays_readable(toolwire):
    assert "海景" in toolwire("parse", stdin=STREAM).out


@pytest.mark.parametrize(
    "format", ["qwen-xml", "Qwen-XML", " qwen-xml ", "Qwen/Qwen3-Coder-30B-A3B-Instruct"]
)
def test_a_format_is_named_or_found_and_tools_type_its_values(toolwire, format):
    Path("tools.json").write_text(json.dumps(TOOLS))
    text = b"<tool_call>\n<function=book>\n<parameter=room>\n7\n</parameter>\n"
    text += b"<parameter=nights>\n2\n</parameter>\n</function>\n</tool_call>"
    result = toolwire("parse", "--format", format, "--tools", "tools.json", stdin=text)
    assert calls(result.json) == [("book", {"room": "7", "nights": 2})]


def test_the_output_is_utf_8_whatever_the_locale():
    command, narrow = (
        [sys.executable, "-m", "toolwire", "parse"],
        {**os.environ, "PYTHONIOENCODING": "cp1252"},
    )
    assert json.loads(subprocess.check_output(command, input=STREAM, env=narrow))["content"] == "好的"


def test_a_recording_is_read(toolwire, server):
    server.replies = [CHUNKS]
    ChatToolwire(model="m", base_url=server.url, http_client=record("bug.jsonl")).bind_tools(TOOLS).invoke(
        "Go"
    )
    assert calls(toolwire("parse", "bug.jsonl").json) == [("book", {"room": "海景"})]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "nothing to parse"),
        (STREAM.decode().encode("utf-16"), "not UTF-8"),
        (STREAM.decode().encode("utf-16-le"), "UTF-16"),
        (STREAM[:-40], "cut off"),
        (events(CHUNKS[:-1], done=False), "without a finish_reason"),
        (b"$ curl localhost\n" + STREAM, "starts on line 2"),
        (b"```jsonl\n" + SHAPES["JSON lines"] + b"```", "starts on line 2"),
        (b"$ curl localhost\n" + SHAPES["an indented completion"], "starts on line 2"),
        (b"HTTP/1.1 502 Bad Gateway\r\nserver: x\r\n\r\n<html>Down</html>", "status 502: <html>Down"),
        (b"HTTP/2 404\r\n\r\n", "status 404"),
        (b'{"error": {"message": "Overloaded"}}', "Overloaded"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(toolwire, data, cause):
    result = toolwire("parse", stdin=data)
    assert (result.code != 0) is True
    assert result.out == ""
    assert cause in result.err


def test_a_missing_file_and_an_unknown_format_are_named(toolwire):
    assert "Cannot read nowhere" in toolwire("parse", "nowhere").err
    assert "hermes" in toolwire("parse", "--format", "hermez", stdin=TEXT).err


def test_a_bare_call_with_choices_among_its_arguments_is_a_models_text(toolwire):
    arguments = {"choices": [{"index": 0, "message": {}}]}
    text = json.dumps({"name": "quiz", "arguments": arguments}, indent=2).encode()
    assert calls(toolwire("parse", "--format", "json", stdin=text).json) == [("quiz", arguments)]


@pytest.mark.parametrize("api", APIS)
def test_each_protocols_stream_and_document_are_read(toolwire, api):
    parts = [("thinking", "Hm.", "signed"), ("call", "c1", "book", '{"room": "a"}')]
    for saved in (stream(api, parts), json.dumps(document(api, parts), indent=1).encode()):
        assert toolwire("parse", stdin=saved).json["tool_calls"][0]["args"] == {"room": "a"}
    assert toolwire("parse", stdin=b"\n\n".join(stream(api, parts).split(b"\n\n")[:-4])).code == 1
