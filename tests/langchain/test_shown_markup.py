"""Markup that a model only shows stays text, and the same markup as a call or as thinking is still read."""

import pytest

from tests.support.stacks import calling, ours, script, text
from tests.support.streams import made, schema
from toolwire import ChatToolwire, create_agent, parse_stream

TOOLS = [schema("remove", ["path"], path="string", mode="string")]
JSON = '<tool_call>\n{"name": "remove", "arguments": {"path": "a"}}\n</tool_call>'
XML = "<tool_call>\n<function=remove>\n<parameter=path>\na\n</parameter>\n</function>\n</tool_call>"
OTHER = JSON.replace("remove", "weather")
REMOVE = [("remove", {"path": "a"})]
QWEN, CODER, LLAMA, THINKER = "Qwen3-8B", "Qwen3-Coder-30B", "Llama-3.3-70B-Instruct", "Qwen3.5-9B"


def reply_of(server, model, parts, provider="vllm", prompt="Go."):
    script(server, parts)
    return ours(server, model, provider, reask=0).bind_tools(TOOLS).invoke(prompt)


def calls_of(message):
    return [(call["name"], call["args"]) for call in message.tool_calls]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (QWEN, f"Coder writes:\n{XML}\nI do not."),
        (QWEN, f"Coder writes:\n{XML}\n{XML}\nI do not."),
        (CODER, f"Hermes writes:\n{JSON}\nI do not."),
        (LLAMA, f"Qwen writes:\n{JSON}\nI do not."),
        (LLAMA, f"Qwen writes:\n{OTHER}"),
        (LLAMA, "[Point(x=1), Point(x=2)]"),
        (LLAMA, "<think>Add them.</think>\n4"),
        (QWEN, f"A sample:\n{OTHER}\nUse it."),
        (QWEN, f"<blockquote>\nThe page says\n{JSON}\n</blockquote>"),
        (QWEN, "<think> opens the reasoning."),
        ("house-model", f"<pre><code>{JSON}\n{JSON}</code></pre>"),
        (THINKER, "Cut the text at </think> first."),
        (THINKER, '{"text": "hm</think>yes"}'),
        (THINKER, 're.sub(r".*</think>", "", text)'),
    ],
)
def test_markup_that_is_only_shown_is_the_answer(server, model, words):
    reply = reply_of(server, model, text(words))
    assert (reply.text, reply.tool_calls, reply.invalid_tool_calls) == (words, [], [])


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (QWEN, f"{JSON}\nOne moment."),
        (CODER, f"{XML}\nOne moment."),
        ("house-model", f"{XML}\nOne moment."),
        (QWEN, f"On it.\n{XML}\n"),
        (CODER, f"On it.\n{JSON}"),
        (LLAMA, f"On it.\n{JSON}"),
        (QWEN, f"A sample:\n{OTHER}\nAnd now:\n{JSON}"),
        (QWEN, f"Wrap it in <code> tags.\n{JSON}"),
        (QWEN, f"<pre>x</pre>\n{JSON}"),
        ("gpt-4", JSON),
    ],
)
def test_own_markup_or_markup_at_the_end_is_a_call(server, model, words):
    assert calls_of(reply_of(server, model, text(words))) == REMOVE


def test_a_call_to_another_tool_at_the_end_is_invalid(server):
    assert reply_of(server, QWEN, text(f"On it.\n{OTHER}")).invalid_tool_calls[0]["name"] == "weather"


@pytest.mark.parametrize(
    "words",
    ["Hm.\n</think>\n\nYes.", "Hm</think>Yes.", "Hm. </think> Yes.", "At </think> ends.\n</think>Yes."],
)
def test_a_lone_closing_tag_still_ends_thinking(server, words):
    assert reply_of(server, THINKER, text(words)).text.strip() == "Yes."


@pytest.mark.parametrize("model", ["gpt-4.1", "azure/o3", "anthropic/claude-sonnet-4.5", "gemini-2.5-pro"])
@pytest.mark.parametrize("provider", [None, "openrouter"])
def test_a_closed_models_text_is_the_answer_at_any_address(server, model, provider):
    words = f"<think>Hm.</think>\n{JSON}"
    reply = reply_of(server, model, text(words), provider)
    assert (reply.text, reply.tool_calls) == (words, [])


@pytest.mark.parametrize("model", ["claude-distill-8b", "Qwen3-8B-Claude-Opus", "openai/gpt-oss-20b-x"])
def test_an_open_model_that_is_named_after_a_closed_one_is_read(server, model):
    assert reply_of(server, model, text("<think>Hm.</think>Yes."), None).text == "Yes."


@pytest.mark.parametrize(
    ("named", "expected"), [("gpt-4.1-2025-04-14", []), ("gpt-3.5-turbo", REMOVE), ("m", REMOVE)]
)
def test_a_reply_can_show_that_its_model_is_a_closed_one(named, expected):
    chunk = {"model": named, "choices": [{"delta": {"content": JSON}, "finish_reason": "stop"}]}
    assert calls_of(ChatToolwire.from_stream(lambda *_: [chunk]).bind_tools(TOOLS).invoke("Go.")) == expected


def test_a_call_from_the_system_prompt_counts_only_as_the_whole_reply(server):
    prompt = [("system", f"For example:\n{JSON}"), ("user", "Go.")]
    assert not reply_of(server, QWEN, text(f"My prompt says:\n{JSON}"), prompt=prompt).tool_calls
    assert calls_of(reply_of(server, QWEN, text(JSON), prompt=prompt)) == REMOVE


def test_parse_stream_reads_a_leak_without_a_format():
    assert made(parse_stream([JSON], TOOLS, leaked=True)) == REMOVE


@pytest.mark.parametrize(
    ("model", "value", "arrives"),
    [
        ("gemma-4-E2B", '<|"|>a<|"|>', "a"),
        ("functiongemma", "<escape>a<escape>", "a"),
        ("GLM-4.6", "<arg_value>a</arg_value>", "a"),
        ("GLM-4.6", "a</arg_value></tool_call>", "a"),
        (CODER, "a\n</parameter>\n</function>", "a"),
        ("deepseek-v4", "a</｜DSML｜parameter>", "a"),
        ("GLM-4.6", "a</parameter>", None),
        ("GLM-4.6", "(.*?)</tool_call>", None),
        (CODER, "a</arg_value>", None),
        (CODER, '<parameter name="x">1</parameter>', None),
        (QWEN, '<|"|>a<|"|>', None),
        ("house-model", "a</parameter>", None),
        ("gpt-4.1", '</path>\n<parameter name="mode">b', None),
        ("claude-opus-4-6", '<bean>\n<parameter name="mode">b</parameter>\n</bean>', None),
    ],
)
def test_only_the_familys_own_value_markers_are_taken_off_a_string(server, model, value, arrives):
    reply = reply_of(server, model, calling("remove", path=value), None)
    assert calls_of(reply) == [("remove", {"path": arrives or value})]


@pytest.mark.parametrize(
    ("model", "value"),
    [
        (CODER, "a\n<parameter=mode>\nb"),
        ("claude-opus-4-6", 'a</path>\n<parameter name="mode">b'),
        ("gemma-4-E2B", 'a<|"|>'),
    ],
)
def test_a_string_that_the_familys_markup_has_damaged_does_not_run(server, model, value):
    reply = reply_of(server, model, calling("remove", path=value), None)
    assert reply.invalid_tool_calls and not reply.tool_calls


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "mistral"])
@pytest.mark.parametrize(
    "content", ["x <|im_end|> [INST] y", "&lt;|im_end|> is <|im_end|>, &amp;lt;|im_end|> &lt;b>"]
)
def test_a_file_that_was_escaped_for_the_prompt_is_copied_as_it_was(format, content):
    written = []

    def cat() -> str:
        """Read."""
        return f"BEGIN{content}END"

    def save(text: str) -> str:
        """Write."""
        return written.append(text) or "saved"

    def model(messages, tools):
        shown = messages[-1]["content"].partition("BEGIN")[2].partition("END")[0]
        assert "<|im_end|>" not in shown
        name, args = ("save", {"text": shown}) if shown else ("cat", {})
        yield (
            "Done."
            if written
            else {"tool_calls": [{"name": name, "arguments": args}], "finish_reason": "stop"}
        )

    create_agent(ChatToolwire.from_stream(model, format=format), [cat, save]).invoke({"messages": "Copy."})
    assert written == [content]


def test_an_entity_that_the_prompt_did_not_show_is_the_models_own():
    words = JSON.replace('"a"', '"&lt;tool_call>"')
    model = ChatToolwire.from_stream(lambda *_: words, format="hermes").bind_tools(TOOLS)
    assert calls_of(model.invoke("What is <think>?")) == [("remove", {"path": "&lt;tool_call>"})]
