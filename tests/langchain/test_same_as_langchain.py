"""A right reply reaches a program as it does through LangChain's own models."""

import json
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.server import Server
from tests.support.stacks import ours, script, theirs
from tests.support.streams import schema

TOOLS = [
    schema("write", ["path", "text"], path="string", text="string", mode="string"),
    schema("remove", path="string"),
]
CALLS = [
    '<tool_call>\n{"name": "remove", "arguments": {"path": "a"}}\n</tool_call>',
    "<tool_call>\n<function=remove>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>",
    "<tool_call>remove<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
    '[TOOL_CALLS]remove[ARGS]{"path": "a"}',
    '<function_calls><invoke name="remove"><parameter name="path">a</parameter></invoke></function_calls>',
    '<|channel|>commentary to=functions.remove <|constrain|>json<|message|>{"path": "a"}<|call|>',
    "<think>\nWhy?\n</think>",
]
TAGS = ["<tool_call>", "</tool_call>", "<think>", "</think>", "</parameter>", "<arg_value>", "[TOOL_CALLS]"]
PROSE = [
    "Here it is.",
    "Größe: 3 × 4 😀",
    "a < b > c & d",
    '{"name": "Ada"}',
    "1. One\n2. Two",
    "你好。",
    "It's 5\" long.",
]
AWKWARD = [
    *CALLS,
    *TAGS,
    "(.*?)",
    " ",
    "\n",
    "null",
    "007",
    '"',
    "\\",
    "\u2028",
    '<|"|>',
    "<escape>",
    "&lt;",
    "{}",
]

calls, tags = st.sampled_from(CALLS), st.sampled_from(TAGS)
shown = st.one_of(
    st.sampled_from(PROSE),
    calls.map("```\n{}\n```".format),
    calls.map("<pre>\n{}\n</pre>".format),
    calls.map(lambda call: "> " + call.replace("\n", "\n> ")),
    tags.map("The parser waits for `{}` here.".format),
    tags.map("Look for {} in the log.".format),
    tags.map(lambda tag: f'pattern = re.compile(r"(.*?){tag}")'),
)
# An open model's own bare markup would be a call or thinking. A closed model may write anything.
open_answers = st.lists(shown, min_size=1, max_size=4).map(
    lambda parts: "\n\n".join(["Notes:", *parts, "That is all."])
)
closed_answers = st.lists(shown | calls | tags, min_size=1, max_size=4).map("\n".join)
strings = st.lists(
    st.sampled_from(AWKWARD) | st.text(st.characters(codec="utf-8"), max_size=5), max_size=4
).map("".join)
arguments = st.fixed_dictionaries({"path": strings, "text": strings})

MODELS = [
    ("gpt-4.1", "openai", "chat", closed_answers),
    ("gpt-4.1", None, "chat", closed_answers),
    ("gpt-5.4", "openai", "responses", closed_answers),
    ("claude-sonnet-4-5", "anthropic", "messages", closed_answers),
    ("Qwen/Qwen3-32B", "vllm", "chat", open_answers),
    ("Qwen/Qwen3-32B", "vllm", "responses", open_answers),
    ("meta-llama/Llama-3.3-70B-Instruct", "vllm", "messages", open_answers),
    ("house-model", None, "chat", open_answers),
    ("qwen3:8b", "ollama", "ollama", open_answers),
]


@pytest.fixture(scope="module")
def server():
    with Server() as running:
        yield running


@cache
def both(server, model, provider, api):
    return ours(server, model, provider, api).bind_tools(TOOLS), theirs(server, model, api).bind_tools(TOOLS)


def seen(message):
    return (
        message.text,
        [(call["name"], call["args"]) for call in message.tool_calls],
        message.invalid_tool_calls,
    )


@pytest.mark.parametrize(
    ("model", "provider", "api", "answers"), MODELS, ids=[f"{m[0]}-{m[2]}" for m in MODELS]
)
@settings(max_examples=30)
@given(data=st.data())
def test_a_right_reply_arrives_as_it_does_through_langchain(server, model, provider, api, answers, data):
    made = data.draw(st.lists(arguments, max_size=2))
    words = data.draw(answers | st.just("") if made else answers)
    parts = [("text", words)] if words else []
    parts += [("call", f"call_{at}", "write", json.dumps(args)) for at, args in enumerate(made)]
    sent = script(server, parts)
    own, stock = both(server, model, provider, api)

    control = stock.invoke("Go.")
    assert control.text == words
    # ChatOllama reads a string argument that looks like JSON as JSON, so there the server's words count.
    expected = (words, [("write", args) for args in made], []) if api == "ollama" else seen(control)
    first, *others = own.stream("Go.")
    assert seen(own.invoke("Go.")) == seen(sum(others, first)) == expected
    assert len(sent) == 3
