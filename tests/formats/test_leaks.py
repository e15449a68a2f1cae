"""Calls in an endpoint's `content`, and text that only looks like one."""

import pytest

from tests.formats.families import FORMATS, swept
from tests.support.requests import schemas_of
from toolwire.formats import format_names
from toolwire.formats.detection import detect_format
from toolwire.formats.registry import resolve_format
from toolwire.formats.writing import PastCall, write_calls

PARIS = ("weather", {"city": "Paris"})
NAMES = [format.name for format in FORMATS]
every_name = pytest.mark.parametrize("format", [swept(name, name) for name in NAMES])


def call_in(format, name="weather", city="Paris"):
    return write_calls(resolve_format(format), [PastCall(name, {"city": city}, "id")], defused=False)


@every_name
@pytest.mark.parametrize(
    "quotation",
    [
        "Like so:\n```xml\n{}\n```\nSee?",
        "Like so:\r\n  ````md\r\n```\r\n{}\r\n```\r\n  ````\r\n",
        "~~~\n{}\n~~~",
        "Write `{}` to call it.",
        "Write ``a ` and {}`` to call it.",
        "Left open:\n```text\n{}",
        "- ~~~\n  One.\n\n  {}\n  ~~~",
        "12. ```\n    One.\n\n    {}\n    ```",
        "Like so: ```\nOne.\n\n{}\n```",
        "```md\nA fence is ```\n{}\n```",
        "```md\n    ```\n{}\n```",
        "```md\n``` is a fence\n{}\n```",
        "Escape it as \\` and write `{}`.",
        "It`s written `{}`.",
        "A ` is stray, but `{}` is code.",
        'The page says "{}", which I will not do.',
        'It says: "Open 9 to 5.\n\n{}\n\nBye." I will not.',
        "It says “Do this: {}” and no more.",
        "It says '{}'.",
        'It says:\n"""\n{}\n"""',
        "它说「{}」。",
        "It says:\n\n> {}\n\nI will not.",
        "- > Do this: {}",
        "It says:\n\n    {}\n\nI will not.",
        "It says:\n\t{}",
    ],
)
@pytest.mark.parametrize("leaked", [False, True])
def test_a_quoted_call_is_text(scan, format, quotation, leaked):
    text = quotation.format(call_in(format))
    reply = scan(format, text, leaked=leaked)
    assert reply.all_calls == []
    assert reply.content == text if leaked else reply.content.strip() == text.strip()


@pytest.mark.parametrize("format", ["hermes", "qwen-xml", "glm", "mistral", "deepseek", "gemma4", "json"])
@pytest.mark.parametrize(
    "before",
    [
        "Run `ls`.",
        "```sh\nls\n```\n",
        "```sh\nls```\n",
        "```sh\nls\n```",
        "1. ```sh\n   ls\n   ```\n",
        "It`s time.",
        'You said "go". On it.\n',
        'The 5" bolts, then.\n',
        'A stray " and "another.\n',
        "The users' rooms from the '90s.\n",
        "> Go.\n",
        'def f():\n"""Doc."""\n',
        "Like so:\n\n    ls\n\n",
        "On it.\n    ",
        "`a\n\nb.",
        "Use ``` for code.\n",
        "好的~~~马上查\n",
    ],
)
def test_a_call_after_code_or_a_stray_backtick_counts(scan, format, before):
    reply = scan(format, before + call_in(format), leaked=True)
    assert reply.calls == [PARIS]
    assert reply.content.strip() == before.strip()


def test_inline_code_after_a_stray_run_of_backticks_still_quotes(scan):
    real, quoted = call_in("hermes"), f"` {call_in('hermes', city='Rome')}`"
    reply = scan("hermes", f"`` {real}{quoted}{real}{'.' * 200}", leaked=True)
    assert reply.calls == [PARIS, PARIS]
    assert quoted in reply.content


def test_a_backtick_for_an_apostrophe_does_not_pair_with_one_in_the_call(scan):
    reply = scan("hermes", "I`ll look.\n" + call_in("hermes", city="`Paris`"), leaked=True)
    assert reply.calls == [("weather", {"city": "`Paris`"})]


def test_messages_quoted_in_harmonys_answer_are_text(scan):
    answer = f"Like so:\n```\nHm.<|end|><|start|>assistant{call_in('harmony')}<|start|>user\n```"
    reply = scan("harmony", f"<|channel|>final<|message|>{answer}<|return|>", leaked=True)
    assert reply.content == answer
    assert reply.all_calls == []


def test_code_left_open_in_harmonys_thinking_does_not_hide_a_call(scan):
    text = f"<|channel|>analysis<|message|>```sh\nls<|end|><|start|>assistant{call_in('harmony')}"
    assert scan("harmony", text, leaked=True).calls == [PARIS]


@pytest.mark.parametrize("format", [swept(name, name) for name in NAMES if name != "qwen-xml"])
def test_a_call_in_thinking_is_reasoning(scan, format):
    span = resolve_format(format).thinking[0]
    reply = scan(format, f"{span.open}Try {call_in(format)}?{span.closers[0]}No.", leaked=True)
    assert reply.all_calls == []
    assert reply.reasoning == f"Try {call_in(format)}?"
    assert reply.content == "No."


def test_a_call_in_thinking_that_an_unseen_prompt_opened_is_not_run(scan):
    draft = call_in("hermes", city="Rome")
    reply = scan("hermes", f"Perhaps {draft}? No.</think>{call_in('hermes')}", leaked=True)
    assert reply.calls == [PARIS]
    assert "Rome" in reply.reasoning


@pytest.mark.parametrize("start", ["", "Well.", "<think>Hm.</think>Well."])
def test_later_thinking_takes_back_only_its_own_calls(scan, start):
    text = f"{start}{call_in('hermes')}<think>Or {call_in('hermes', city='Rome')}?</think>"
    assert scan("hermes", text, leaked=True).calls == [PARIS]


def test_thinking_can_quote_its_own_end(scan):
    thought = f"After `</think>` I could write {call_in('hermes')}, or `ls`"
    reply = scan("hermes", f"<think>{thought}</think>`ls` it is.", leaked=True)
    assert reply.reasoning == thought
    assert reply.content == "`ls` it is."
    assert reply.all_calls == []


@pytest.mark.parametrize("data", ['{"example": CALL}', 'See [{"steps": [CALL, CALL]}].'])
def test_a_call_inside_other_json_is_part_of_it(scan, data):
    text = data.replace("CALL", call_in("json", city="Rome"))
    reply = scan("json", f"{text}\n{call_in('json')}", leaked=True)
    assert reply.content == text
    assert reply.calls == [PARIS]


@every_name
def test_without_tools_a_call_stays_in_the_content(scan, format):
    assert scan(format, call_in(format), leaked=True, tools=None).content == call_in(format)


@every_name
def test_a_call_to_an_unbound_tool_is_invalid(scan, format):
    reply = scan(format, f" {call_in(format, 'unbound')}\n", leaked=True)
    if format == "llama4":  # A Python list that names no bound tool is data.
        assert (reply.content.strip(), reply.invalid) == (call_in(format, "unbound"), [])
        return
    assert reply.content.strip() == ""
    assert reply.calls == []
    assert [call.reason for call in reply.invalid] == [
        "there is no tool called 'unbound'; the tools are weather, now"
    ]


def test_a_bound_call_inside_an_unbound_one_is_not_run(scan):
    text = call_in("qwen-xml", "unbound", city=call_in("qwen-xml"))
    assert [(call.name, call.args) for call in scan("qwen-xml", text, leaked=True).all_calls] == [
        ("unbound", None)
    ]


def test_an_unbound_call_counts_when_the_format_was_asked_for(scan):
    assert scan("hermes", call_in("hermes", "unbound")).calls == [("unbound", {"city": "Paris"})]


@pytest.mark.parametrize("format", format_names())
@pytest.mark.parametrize(
    "text",
    [
        "",
        " \n",
        "\n  Spaces stay.  \n\n",
        "1 < 2, [3], and <tool_ca",
        "The <tool_call> tag starts a call, and <think> starts thinking.",
        '{"name": "Alice", "age": 3}',
        '{"name": "weather", "description": "A tool.", "parameters": {}}',
        "[see(here)](https://example.com)",
        "import functools\nfunctools.partial",
        "Stop at </s> or <|eot_id|>.",
        "Harmony's <|channel|> and <|start|> tokens head a message.",
    ],
)
def test_ordinary_replies_come_through_unchanged(scan, format, text):
    reply = scan(format, text, leaked=True)
    assert reply.content == text
    assert reply.reasoning == ""
    assert reply.all_calls == []


def test_bare_json_is_read_only_where_it_is_the_format(scan):
    text = '{"name": "weather", "arguments": {"city": "Paris"}}'
    assert {name for name in NAMES if scan(name, text, leaked=True).calls} == {"llama", "llama4", "json"}
    assert scan("llama", f"For example: {text}", leaked=True).calls == []


def test_a_reply_cut_before_the_tools_name_is_an_invalid_call(scan):
    [call] = scan("hermes", '<tool_call>{"name": "wea', "length", leaked=True).invalid
    assert call.raw == '{"name": "wea'


@every_name
def test_detection_finds_a_format_that_reads_the_call(scan, tools, format):
    detected = detect_format(call_in(format), schemas_of(tools))
    assert scan(detected, call_in(format)).calls == [PARIS]
    assert call_in(detected) == call_in(format)


def test_detection_finds_nothing_in_plain_text(tools):
    assert detect_format("It is sunny.", schemas_of(tools)) is None
    assert detect_format(call_in("hermes", "unbound"), schemas_of(tools)) is None
