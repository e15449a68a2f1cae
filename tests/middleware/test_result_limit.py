import re

import pytest
from langchain.agents.middleware import ModelRequest
from langchain_core.messages import AIMessage, ToolMessage

from tests.hooks.support import HELLO, echo, texts
from toolwire import UsageError
from toolwire.middleware import ResultLimit
from toolwire.testing import ScriptedModel, call

IMAGE = {"type": "image", "base64": "A" * 100, "mime_type": "image/png"}


def shown(content, max_chars):
    request = ModelRequest(model=ScriptedModel(), messages=[ToolMessage(content, tool_call_id="1")])
    return ResultLimit(max_chars).wrap_model_call(request, lambda request: request.messages[0])


def test_the_model_sees_both_ends_and_the_thread_keeps_all(build, run):
    def dump() -> str:
        """Dump it all."""
        return "start" + "x" * 2_000_000 + "end"

    model = ScriptedModel([call("dump"), "done"])
    assert texts(run(build(model, [dump], middleware=[ResultLimit()]), HELLO))[2] == dump()
    seen = model.requests[1].messages[-1]["content"]
    assert re.fullmatch(r"startx{14995}\s+\[1,970,008 of this result's 2,000,008 .*\]\s+x{14997}end", seen)


def test_an_earlier_result_is_shortened_and_a_long_question_is_not(build):
    reply = AIMessage("", tool_calls=[{"name": "echo", "args": {}, "id": "1"}])
    history = [("user", "hi"), reply, ToolMessage("r" * 5000, tool_call_id="1"), ("user", "q" * 5000)]
    model = ScriptedModel(["done"])
    build(model, [echo], middleware=[ResultLimit(100)]).invoke({"messages": history})
    result, question = (message["content"] for message in model.requests[0].messages[2:])
    assert len(result) < 250
    assert len(question) == 5000


@pytest.mark.parametrize("content", ["0123456789", ["01234", IMAGE, {"type": "text", "text": "56789"}]])
def test_a_result_at_the_limit_is_unchanged(content):
    assert shown(content, 10).content == content


@pytest.mark.parametrize("max_chars", range(1, 12))
def test_text_blocks_share_the_limit_and_media_stays(max_chars):
    whole = "abcdefghijkl"
    result = shown(
        [{"type": "text", "text": "abc"}, "def", IMAGE, {"type": "text", "text": "ghijkl"}], max_chars
    )
    head, missing, tail = re.fullmatch(r"(\w*)\s+\[(\d+) of .*\]\s+(\w*)", result.text).groups()
    assert len(head + tail) == max_chars
    assert int(missing) == 12 - max_chars
    assert whole.startswith(head)
    assert whole.endswith(tail)
    assert IMAGE in result.content


def test_a_block_of_data_is_shortened_as_text():
    (block,) = shown([{"type": "json", "json": list(range(10_000))}], 50).content
    assert block["text"].endswith("9999]}")
    assert len(block["text"]) < 200


def test_a_bad_limit_is_named():
    with pytest.raises(UsageError, match="max_chars"):
        ResultLimit(0)
