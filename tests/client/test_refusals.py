"""A refusal is met with the smallest change, and what is learned holds only for requests like that one."""

import json
from dataclasses import replace

import httpx2
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from tests.support.ollama import Ollama, line
from tests.support.protocols import bodies, refusal
from tests.support.streams import TOOLS, delta, mock_model, text_reply
from toolwire import ToolwireError
from toolwire.langchain.settings import core_of

HI = text_reply("Hi")
WHOLE = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}]
}
each_status = pytest.mark.parametrize("status", [400, 422, 500])


def on_vllm(*replies, **settings):
    requests = []
    return mock_model(*replies, requests=requests, provider="vllm", **settings), requests


def medium(kind, name):
    return {"type": kind, "base64": name, "mime_type": "image/png" if kind == "image" else "audio/wav"}


def results(*media):
    history = [HumanMessage("Go.")]
    for at, part in enumerate(media):
        history.append(AIMessage("", tool_calls=[{"id": f"c{at}", "name": "look", "args": {}}]))
        history.append(ToolMessage([part], tool_call_id=f"c{at}"))
    return history


def names_in(request):
    return [name for name in ("PIC0", "PIC1", "PIC2", "SND0") if name.encode() in request.content]


SEEN = results(medium("audio", "SND0"), *(medium("image", f"PIC{n}") for n in range(3)))


@each_status
@pytest.mark.parametrize(
    "complaint",
    [
        "At most 2 image(s) may be provided in one request.",
        "At most 2 image(s) may be provided in one prompt. Set `--limit-mm-per-prompt` to increase it.",
        "You set or defaulted to image=2 in `--limit-mm-per-prompt`, but passed 3 image items.",
        "Too many images provided. This model supports up to 2 images",
        "Image count 3 exceeds limit 2 per request.",
    ],
)
def test_only_the_oldest_media_of_the_refused_kind_give_way(complaint, status):
    repairs = []
    model, requests = on_vllm(refusal(complaint, status), HI, HI, on_repair=repairs.append)
    model.invoke(SEEN)
    model.invoke(SEEN)
    assert [names_in(request) for request in requests[1:]] == [["PIC1", "PIC2", "SND0"]] * 2
    assert "image replaced by a note: the server refuses it" in [repair.detail for repair in repairs]


def test_a_picture_that_cannot_be_read_costs_only_itself_and_only_once():
    model, requests = on_vllm(refusal("Invalid image data."), HI, HI)
    model.invoke(SEEN)
    model.invoke(SEEN)
    assert [len(names_in(request)) for request in requests] == [4, 3, 4]


def test_a_kind_that_the_model_lacks_leaves_the_others():
    model, requests = on_vllm(refusal("audio input is not supported", 500), HI)
    model.invoke(SEEN)
    assert names_in(requests[1]) == ["PIC0", "PIC1", "PIC2"]


def test_a_user_who_sends_too_many_pictures_is_told():
    model, _ = on_vllm(*[refusal("At most 1 image(s) may be provided in one request.")] * 2)
    with pytest.raises(ToolwireError, match="Send fewer"):
        model.invoke([HumanMessage([medium("image", "PIC0"), medium("image", "PIC1")])])


@pytest.mark.parametrize(
    ("complaint", "status"),
    [
        ("Cannot use tools with stream", 500),
        ("Your organization must be verified to stream this model.", 403),
        ("Unsupported value: 'stream' does not support true with this model.", 400),
        ("This model doesn't support tool use in streaming mode.", 400),
        ("Tools are not supported in streaming mode.", 400),
        ("Streaming is not supported with tools.", 422),
    ],
)
def test_a_refused_stream_is_not_asked_for_again_in_such_a_request(complaint, status):
    whole = [httpx2.Response(200, json=WHOLE) for _ in range(2)]
    model, requests = on_vllm(refusal(complaint, status), *whole, HI)
    assert [model.bind_tools(TOOLS).invoke("Go").text for _ in range(2)] == ["Hi", "Hi"]
    model.invoke("Go")
    assert [bool(body.get("stream")) for body in bodies(requests)] == [True, False, False, True]
    assert "tools" in bodies(requests)[1]


@pytest.mark.parametrize("complaint", ["upstream connect error", "The image server is busy", "stream closed"])
def test_a_busy_server_changes_nothing(complaint):
    model, requests = on_vllm(refusal(complaint, 503))
    with pytest.raises(ToolwireError):
        model.invoke(SEEN, thinking="high")
    assert len(requests) == 1


@each_status
@pytest.mark.parametrize("setting", ["thinking", "reasoning_effort"])
@pytest.mark.parametrize(
    ("complaint", "sent"),
    [
        ("Unexpected reasoning effort high. Supported types are xhigh (default), medium, and low.", "xhigh"),
        ("reasoning_effort must be one of 'low', 'medium'", "medium"),
        ("Unsupported parameter: 'reasoning_effort'", None),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_model_has(complaint, sent, setting, status):
    model, requests = on_vllm(refusal(complaint, status), HI, HI, **{setting: "high"})
    model.invoke("Go")
    model.invoke("Go")
    assert [body.get("reasoning_effort") for body in bodies(requests)] == ["high", sent, sent]


def test_an_effort_is_kept_if_another_protocol_takes_it():
    complaint = "Function tools with reasoning_effort are not supported. Please use /v1/responses instead."
    model, _ = on_vllm(refusal(complaint), reasoning_effort="high")
    with pytest.raises(ToolwireError, match="api='responses'"):
        model.bind_tools(TOOLS).invoke("Go")


def test_an_ollama_without_levels_still_answers():
    refused = httpx2.Response(400, json={"error": 'think value "low" is not supported for this model'})
    server = Ollama(refused, [line("stop", content="Hi")])
    assert server.model(provider="ollama", thinking="low").invoke("Go").text == "Hi"
    assert [body.get("think") for body in server.bodies] == ["low", None]


def test_what_one_prompt_leaves_of_the_cap_is_not_remembered():
    complaint = refusal("max_tokens must be at most 2048 for this prompt")
    model, requests = on_vllm(complaint, HI, HI, max_tokens=3000)
    model.invoke("Long")
    model.invoke("Short")
    assert [body["max_tokens"] for body in bodies(requests)] == [3000, 2048, 3000]


def test_what_was_learned_is_forgotten_in_time():
    model, requests = on_vllm(refusal("max_tokens: 9000 > 8192"), HI, HI, max_tokens=9000)
    model.invoke("Go")
    learned = core_of(model).source.workarounds
    learned["m"] = replace(learned["m"], expires_at=learned["m"].expires_at - 3601)
    model.invoke("Go")
    assert [body["max_tokens"] for body in bodies(requests)] == [9000, 8192, 9000]


MALFORMED = {
    "type": "object",
    "properties": {
        "a": {"type": "str", "required": True, "description": ["x"], "enum": "y"},
        "b": True,
        "c": {"type": "array", "items": "int", "properties": []},
    },
}
WELL_FORMED = {
    "type": "object",
    "properties": {
        "a": {"type": "string", "description": '["x"] (enum: "y")'},
        "b": {},
        "c": {"type": "array", "items": {"type": "integer"}},
    },
    "required": ["a"],
}


def test_ollama_gets_a_malformed_schema_mended():
    server = Ollama()
    server.model(provider="ollama").bind_tools([{"name": "f", "parameters": MALFORMED}]).invoke("Go")
    assert server.bodies[0]["tools"][0]["function"]["parameters"] == WELL_FORMED


@each_status
def test_another_server_gets_it_mended_once_it_has_refused_it(status):
    model, requests = on_vllm(refusal("JSON schema conversion failed: Unrecognized schema", status), HI)
    model.bind_tools([{"name": "f", "parameters": MALFORMED}]).invoke("Go")
    sent = [body["tools"][0]["function"]["parameters"] for body in bodies(requests)]
    assert sent == [MALFORMED, WELL_FORMED]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("written", "read"),
    [('```json\n{"a": 1}\n```', '{"a": 1}'), (json.dumps({"a": "```1```"}),) * 2, ("```\nno JSON\n```",) * 2],
)
def test_an_answer_in_a_format_loses_its_code_fence(written, read, is_streamed):
    model, _ = on_vllm([*(delta(content=piece) for piece in written), delta("stop")])
    bound = model.bind(response_format={"type": "json_object"})
    text = "".join(chunk.text for chunk in bound.stream("Go")) if is_streamed else bound.invoke("Go").text
    assert text == read
