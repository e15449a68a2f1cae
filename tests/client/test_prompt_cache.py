"""What is sent for the earlier turns of a conversation stays the same, so the server's prompt cache hits."""

import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.support.protocols import bodies
from tests.support.streams import TOOLS, mock_model, schema, text_reply

OFFERED = [*TOOLS, schema("db.find", **{"a<": "integer", "kind": {"const": "x"}})]
PICTURE = [{"type": "text", "text": "Here."}, {"type": "image", "base64": "QUJD", "mime_type": "image/png"}]
MODELS = [
    {"provider": "ollama", "model": "qwen3.5"},
    {"provider": "vllm", "model": "gemma-3"},
    {"provider": "vllm", "model": "kimi-k2"},
    {"provider": "mistral", "model": "mistral-large"},
    {"provider": "deepseek", "model": "deepseek-chat"},
    {"provider": "gemini", "model": "gemini-3-pro"},
    {"provider": "anthropic", "model": "claude-sonnet-4-6"},
    {"provider": "anthropic", "model": "claude-opus-5"},
    {"provider": "openai", "model": "gpt-5.6"},
    *({"provider": "vllm", "format": name} for name in ("hermes", "llama", "mistral", "kimi-k2")),
]


def step(kind, call_id, thought, note):
    """A reply of the model, and what follows before it is asked again."""
    fields = {"additional_kwargs": {"reasoning_content": thought} if thought else {}}
    call = {"id": call_id, "name": "db.find", "args": {"a<": 1}}
    messages = {
        "answer": [AIMessage("So.", **fields), HumanMessage("And?")],
        "call": [AIMessage("", tool_calls=[call], **fields), ToolMessage("ok", tool_call_id=call_id)],
        "picture": [AIMessage("", tool_calls=[call]), ToolMessage(PICTURE, tool_call_id=call_id)],
        "interrupted": [AIMessage("", tool_calls=[call, call]), HumanMessage("Stop.")],
        "invalid": [
            AIMessage("", invalid_tool_calls=[{**call, "args": '{"a', "error": "cut"}]),
            HumanMessage("Hm."),
        ],
    }[kind]
    return [*messages, SystemMessage(note)] if note else messages


STEPS = st.builds(
    step,
    st.sampled_from(["answer", "call", "picture", "interrupted", "invalid"]),
    st.sampled_from(["", "call_0", "a very long id, with spaces, that no provider takes"]),
    st.sampled_from(["", "Hm."]),
    st.sampled_from(["", "", "Be brief."]),
)


@pytest.mark.parametrize("described", MODELS, ids=lambda described: "-".join(described.values()))
@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(STEPS, min_size=2, max_size=4))
def test_each_request_starts_as_the_one_before(described, steps):
    requests, history = [], [SystemMessage("Help."), HumanMessage("Go")]
    model = mock_model(text_reply("Hi"), requests=requests, api_key="k", **described).bind_tools(OFFERED)
    for messages in [[], *steps]:
        history += messages
        model.invoke(history)
    sent = [body for body in bodies(requests) if body.keys() & {"messages", "input"}]
    for body in sent:
        body.pop("options", None)  # Ollama's context grows.
    for earlier, later in pairwise(sent):
        key = "input" if "input" in earlier else "messages"
        assert json.dumps({**later, key: later[key][: len(earlier[key])]}) == json.dumps(earlier)
