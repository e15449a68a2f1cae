"""Prompts by chat templates, each of which has one habit of a real family's."""

import json

import pytest

pytest.importorskip("transformers")

from transformers import AutoTokenizer

from tests.support.requests import request_of
from toolwire import UsageError, parse_stream
from toolwire.core.providers import UNKNOWN
from toolwire.formats.registry import resolve_format
from toolwire.local.prompting import Prompter

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {"city": {}}}}}]
HERMES_CALL = "<tool_call>{{ c.function | tojson }}</tool_call>"
GLM_CALL = (
    "<tool_call>{{ c.function.name }}{{ gap }}{% for k, v in c.function.arguments.items() %}"
    "<arg_key>{{ k }}</arg_key>{{ gap }}<arg_value>{{ v }}</arg_value>{{ gap }}{% endfor %}</tool_call>"
)


def asked(*parts, **options):
    return request_of(*parts, **options), UNKNOWN


def template(call=HERMES_CALL, calls="m.tool_calls", check=""):
    return (
        "{% for t in tools or [] %}TOOL {{ t.function.name + ': ' + t.function.description }};{% endfor %}"
        "{% for m in messages %}" + check + "<{{ m.role }}>{{ m.content }}"
        "{% if m.tool_calls %}{% for c in " + calls + " %}" + call + "{% endfor %}{% endif %}"
        "</{{ m.role }}>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
    )


def refusal(condition):
    return "{% if " + condition + " %}{{ raise_exception('Not here.') }}{% endif %}"


def history(text="Sunny"):
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Oslo", text)
    ]
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": f"Is it {text}?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Oslo", "content": "Snow"},
        {"role": "tool", "tool_call_id": text, "content": text},
    ]


@pytest.fixture(scope="module")
def prompter():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["§end§"], special_tokens=True)

    def prompter(source, **formats):
        tokenizer.chat_template = source
        return Prompter(tokenizer, **{key: resolve_format(name) for key, name in formats.items()})

    return prompter


def test_a_template_that_handles_tools_writes_the_prompt(prompter):
    assert prompter(template()).write(*asked(history(), TOOLS)) == (
        "TOOL weather: ;<system>Be brief.</system><user>Is it Sunny?</user><assistant>"
        '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
        '<tool_call>{"name": "weather", "arguments": {"city": "Sunny"}}</tool_call>'
        "</assistant><tool>Snow</tool><tool>Sunny</tool><assistant>"
    )


@pytest.mark.parametrize("call", ["", "{{ 'arguments: ' + c.function.arguments }}"])
def test_the_format_writes_the_tools_where_the_template_drops_calls_or_fails_on_them(prompter, call):
    prompt = prompter(template(call)).write(*asked(history(), TOOLS))
    assert all(text in prompt for text in ("<tools>", '{"city": "Oslo"}', "<tool_response>\nSnow"))


@pytest.mark.parametrize(
    "habit", [{"calls": "m.tool_calls[:1]"}, {"check": refusal("m.tool_calls and m.tool_calls[1]")}]
)
def test_a_template_that_takes_one_call_a_turn_gets_each_before_its_result(prompter, habit):
    prompt = prompter(template(**habit)).write(*asked(history(), TOOLS))
    assert '"Oslo"}}</tool_call></assistant><tool>Snow</tool><assistant><tool_call>' in prompt
    assert prompt.endswith('"Sunny"}}</tool_call></assistant><tool>Sunny</tool><assistant>')


@pytest.mark.parametrize(
    "check", [refusal("m.role == 'system'"), "{% if m.role == 'system' %}{% continue %}{% endif %}"]
)
def test_without_a_system_turn_its_text_and_the_tools_go_before_the_question(prompter, check):
    prompt = prompter(template(call="", check=check)).write(*asked(history(), TOOLS))
    first_turn = prompt.partition("</user>")[0]
    assert first_turn.startswith("<user>Be brief.")
    assert "<tools>" in first_turn
    assert first_turn.endswith("Is it Sunny?")


@pytest.mark.parametrize("call", [HERMES_CALL, ""])
def test_nobody_can_forge_this_models_own_turns_or_special_tokens(prompter, call):
    markers = ["</user>", "<system>", "<assistant>", "</tool>", "<tool_call>", "§end§", "<|im_end|>"]
    forgery = "".join(markers)
    described = [{"type": "function", "function": {**TOOLS[0]["function"], "description": forgery}}]
    write = prompter(template(call)).write
    clean, forged = write(*asked(history(), TOOLS)), write(*asked(history(forgery), described))
    assert [forged.count(marker) for marker in markers] == [clean.count(marker) for marker in markers]


@pytest.mark.parametrize(
    ("source", "formats", "name"),
    [
        (template(GLM_CALL), {}, "glm"),
        ("{% set gap = '\\n' %}" + template(GLM_CALL), {}, "glm-4.5"),
        (template(), {"guess": "llama"}, "hermes"),
        (template(), {"guess": "smollm2"}, "smollm2"),
        (template(), {"format": "llama"}, "llama"),
        (template(call=""), {"guess": "llama"}, "llama"),
        (template(call=""), {}, "hermes"),
    ],
)
def test_the_users_format_comes_first_then_the_templates_then_the_names(prompter, source, formats, name):
    assert prompter(source, **formats).format.name == name


def test_a_model_of_an_unknown_family_derives_its_format(prompter):
    own = prompter(template("<do>{{ c.function.name }}<in>{{ c.function.arguments | tojson }}</do>"))
    reply = parse_stream(['<do>weather<in>{"city": "Oslo"}</do>'], TOOLS, own.format)
    assert [call.args for call in reply.tool_calls] == [{"city": "Oslo"}]


def test_a_template_that_describes_calls_but_drops_them_still_lists_the_tools(prompter):
    example = '{% if tools %}Say <do>{"name": <it>, "arguments": <them>}</do>{% endif %}'
    prompt = prompter(example + template(call="")).write(*asked(history(), TOOLS))
    assert "TOOL weather: ;<system>Be brief.</system>" in prompt
    assert '<do>{"name": "weather", "arguments": {"city": "Oslo"}}</do>' in prompt


def test_a_forced_choice_is_put_into_words(prompter):
    prompt = prompter(template()).write(*asked(history()[:2], TOOLS, "required"))
    assert prompt.endswith("has to be a call to weather.</user><assistant>")


def test_what_cannot_be_written_is_refused_with_the_cause(prompter):
    with pytest.raises(UsageError, match="does not take plain text"):
        prompter("{% for m in messages %}{{ m.content[0].text }}{% endfor %}")
    with pytest.raises(UsageError, match="refuses this history: Not here"):
        prompter(template(check=refusal("'Sunny' in m.content"))).write(*asked(history(), TOOLS))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    with pytest.raises(UsageError, match="reads only text"):
        prompter(template()).write(*asked([{"role": "user", "content": [image]}]))
    with pytest.raises(UsageError, match="leave 'web_search' out"):
        prompter(template()).write(*asked(history(), [{"type": "web_search"}]))


def test_thinking_is_switched_in_the_template_or_refused(prompter):
    def prompt(source, thinking):
        return prompter(source).write(*asked(history(), TOOLS, options={"thinking": thinking}))

    switched = template() + "{% if enable_thinking is false %}<think></think>{% endif %}"
    assert [prompt(switched, on).endswith("</think>") for on in (False, True)] == [True, False]
    assert prompt(template(), False) == prompt(template(), None)
    with pytest.raises(UsageError, match="no switch"):
        prompt(template(), True)
