"""Each family's own text, typed out here rather than written by the code under test."""

import pytest

PARIS = ("weather", {"city": "Paris"})
JSON = '{"name": "weather", "arguments": {"city": "Paris"}}'
HERMES = f"<tool_call>\n{JSON}\n</tool_call>"
FUNCTION = "<function=weather>\n<parameter=city>\nParis\n</parameter>\n</function>"
QWEN = f"<tool_call>\n{FUNCTION}\n</tool_call>"
GLM = "<tool_call>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>"


def dsml(section, space=""):
    tag = f"｜DSML｜{space}"
    return (
        f'<{tag}{section}>\n<{tag}invoke name="weather">\n'
        f'<{tag}parameter name="city" string="true">Paris</{tag}parameter>\n</{tag}invoke>\n</{tag}{section}>'
    )


def deepseek(call):
    return f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"


SPELLINGS = [
    ("hermes", HERMES),
    ("hermes", f"<tool_call>[{JSON}]</tool_call>"),
    ("hermes", '<tool_call>{"arguments": {"city": "Paris"}, "name": "weather"}</tool_call>'),
    ("smollm2", f"<tool_call>[\n{JSON}\n]</tool_call>"),
    ("smollm2", HERMES),
    ("qwen-xml", QWEN),
    ("qwen-xml", HERMES),
    ("glm", GLM),
    ("glm-4.5", GLM.replace("><", ">\n<").replace("weather", "weather\n")),
    ("deepseek", deepseek('function<｜tool▁sep｜>weather\n```json\n{"city": "Paris"}\n```')),
    ("deepseek", deepseek('weather<｜tool▁sep｜>{"city": "Paris"}')),
    ("deepseek", dsml("function_calls")),
    ("deepseek", dsml("tool_calls")),
    ("deepseek-v3", dsml("calls", " ")),
    (
        "kimi-k2",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:3<|tool_call_argument_begin|>"
        '{"city": "Paris"}<|tool_call_end|><|tool_calls_section_end|>',
    ),
    (
        "kimi-k3",
        '<|open|>tools<|sep|><|open|>call tool="weather" index="1"<|sep|>'
        '<|open|>argument key="city" type="string"<|sep|>Paris<|close|>argument<|sep|>'
        "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    ("harmony", '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Paris"}'),
    ("harmony", ' to=functions.weather<|channel|>commentary json<|message|>{"city": "Paris"}<|call|>'),
    ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Paris"}</s>'),
    ("mistral", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Paris"}'),
    ("mistral", f"[TOOL_CALLS] [{JSON}]"),
    ("llama", JSON.replace("arguments", "parameters")),
    (
        "llama",
        '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Paris"}}<|eom_id|>',
    ),
    ("llama", '<function=weather>{"city": "Paris"}</function>'),
    ("llama", "[weather(city='Paris')]"),
    ("llama4", '<|python_start|>[weather(city="Paris")]<|python_end|>'),
    ("gemma4", '<|tool_call>call:weather{city:<|"|>Paris<|"|>}<tool_call|><|tool_response>'),
    ("json", JSON),
    ("json", f"[{JSON}]"),
    ("json", f"```json\n{JSON}\n```"),
    ("json", f'{{"type": "function", "function": {JSON}}}'),
    ("json", f'{{"tool_calls": [{JSON}]}}'),
    ("lfm2", '<|tool_call_start|>[weather(city="Paris")]<|tool_call_end|>'),
    ("lfm2", f"<|tool_call_start|>\n{JSON}\n<|tool_call_end|>"),
    (
        "minimax-m2",
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Paris</parameter>\n'
        "</invoke>\n</minimax:tool_call>",
    ),
    ("seed-oss", QWEN.replace("tool_call", "seed:tool_call").replace("\nParis\n", "Paris")),
    ("granite", f"<|tool_call|>[{JSON}]"),
    ("granite", f"<tool_call>[{JSON}]"),
    ("phi", f"functools[{JSON}]"),
    ("phi", f"<|tool_call|>[{JSON}]<|/tool_call|>"),
]


@pytest.mark.parametrize(("format", "text"), SPELLINGS)
@pytest.mark.parametrize("leaked", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_spellings(scan, format, text, leaked, newline):
    reply = scan(format, text.replace("\n", newline), leaked=leaked)
    assert reply.content == ""
    assert reply.calls == [PARIS]
    assert reply.invalid == []


def test_ids_that_the_model_wrote_are_kept(scan):
    ids = {call.id for format, text in SPELLINGS for call in scan(format, text).all_calls}
    assert ids == {"", "functions.weather:3", "a1b2c3d4e"}


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", f"<tool_call>{JSON}"),
        ("hermes", f"<tool_call>{JSON}}}</tool_call>"),
        ("hermes", f"<tool_call>```json\n{JSON}\n```</tool_call>"),
        ("hermes", "<tool_call>{'name': 'weather', 'arguments': {'city': 'Paris',}}</tool_call>"),
        ("hermes", r'<tool_call>{"name": "weather", "arguments": "{\"city\": \"Paris\"}"}</tool_call>'),
        ("smollm2", f"<tool_call>[{JSON}</tool_call>"),
        ("mistral", '[TOOL_CALLS]weather{"city": "Paris"}'),
        ("qwen-xml", FUNCTION),
        ("qwen-xml", QWEN.replace("</parameter>\n", "")),
        ("qwen-xml", QWEN.replace("</function>\n", "")),
        ("glm", GLM.replace("</arg_value>", "")),
    ],
)
def test_a_slip_with_one_reading_is_mended_and_recorded(scan, format, text):
    reply = scan(format, text)
    assert reply.content == ""
    assert reply.calls == [PARIS]
    assert reply.all_calls[0].repairs


@pytest.mark.parametrize(
    ("format", "call", "closer"), [("glm", GLM, "</arg_value>"), ("qwen-xml", QWEN, "</parameter>")]
)
def test_a_missing_closer_does_not_swallow_what_follows(scan, format, call, closer):
    assert scan(format, call.replace(closer, "", 1).replace("\n\n", "\n") + "\n" + call).calls == [
        PARIS,
        PARIS,
    ]
    reply = scan(format, call.replace(closer, "").replace("\n\n", "\n") + "Done.")
    assert reply.calls == [PARIS]
    assert reply.content == "Done."


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", "<tool_call>weather in Paris</tool_call>"),
        ("hermes", f"<tool_call>{JSON[:-1]}</tool_call>"),
        ("hermes", f'<tool_call>{JSON}, "days": 3}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "city": "Paris"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "weather", "arguments": ["Paris"]}</tool_call>'),
        (
            "glm",
            GLM.replace("</tool_call>", "<arg_key>city</arg_key><arg_value>Rome</arg_value></tool_call>"),
        ),
        ("glm", GLM.replace("Paris</arg_value>", "Pa</tool_call>ris")),
        ("glm", GLM.replace("Paris", "Pa</arg_value></tool_call>ris")),
        ("qwen-xml", QWEN.replace("city", "tags").replace("Paris", '["a", "b')),
        ("mistral", "[TOOL_CALLS] no idea"),
        ("deepseek", deepseek('weather<｜tool▁sep｜>{"city": "Paris"')),
        ("harmony", '<|channel|>commentary to=functions.weather<|message|>{"city": "Paris"}, "days": 3}'),
        ("harmony", "<|channel|>commentary to=python<|message|>print(1)"),
        ("llama4", "[weather('Paris')]"),
        ("llama4", "[weather(city=__import__('os').getcwd())]"),
        ("llama4", "[now(), weather(city='Par"),
        ("gemma4", "<|tool_call>call:weather{city:Paris}<tool_call|>"),
    ],
)
def test_what_has_no_single_reading_is_invalid(scan, format, text):
    reply = scan(format, text)
    assert reply.calls == []
    assert reply.invalid
    assert all(call.reason and call.raw in text for call in reply.invalid)


@pytest.mark.parametrize(("format", "call"), [("hermes", HERMES), ("qwen-xml", QWEN), ("glm", GLM)])
def test_whole_calls_stand_beside_broken_ones(scan, format, call):
    reply = scan(format, f"{call}\n<tool_call>{{oops}}</tool_call>\n{call}\n{call[:-20]}", "length")
    assert [call.args is not None for call in reply.all_calls] == [True, False, True, False]


def test_a_missing_closing_tag_is_not_supplied_for_a_reply_that_was_cut(scan):
    assert scan("hermes", f"<tool_call>{JSON}", "length").calls == []
    assert scan("glm", GLM.replace("</arg_value>", ""), "length").calls == []


@pytest.mark.parametrize(
    ("format", "call"), [("qwen-xml", QWEN), ("glm", GLM), ("deepseek", dsml("tool_calls"))]
)
def test_a_raw_value_can_quote_a_whole_call(scan, format, call):
    value = f"Write this:\n{call.replace('Paris', 'Rome')}\nand wait."
    assert scan(format, call.replace("Paris", value)).calls == [("weather", {"city": value})]


@pytest.mark.parametrize(
    ("key", "raw", "value"),
    [
        ("city", "007", "007"),
        ("city", '{"a": 1}', '{"a": 1}'),
        ("city", "  two\n\nlines\n", "  two\n\nlines\n"),
        ("city", "", ""),
        ("days", "3", 3),
        ("days", "soon", "soon"),
        ("exact", "True", True),
        ("limit", "None", None),
        ("tags", "['a', None]", ["a", None]),
        ("either", "42", 42),
        ("either", "true", "true"),
        ("undeclared", "[1]", [1]),
        ("undeclared", "'a'", "'a'"),
    ],
)
def test_raw_values_are_typed_by_the_schema(scan, key, raw, value):
    [(_, arguments)] = scan("qwen-xml", QWEN.replace("city", key).replace("Paris", raw)).calls
    assert repr(arguments) == repr({key: value})


def test_python_literals(scan):
    text = """[weather(note='''it's "a=b" ), ''', tags=(1, {'k': None}), exact=True), now()]"""
    arguments = {"note": 'it\'s "a=b" ), ', "tags": [1, {"k": None}], "exact": True}
    assert scan("llama4", text).calls == [("weather", arguments), ("now", {})]


def test_an_empty_list_is_no_call(scan):
    reply = scan("smollm2", "<tool_call>[]</tool_call>")
    assert reply.content == ""
    assert reply.all_calls == []


@pytest.mark.parametrize(
    ("format", "text", "tail"),
    [
        ("hermes", "\n<think>\nHm.\n</think>\n\nYes.", ""),
        ("hermes", "Hm.\n</think>\n\nYes.", "<|im_start|>assistant\n<think>\n"),
        ("hermes", "<think>Hm.</think>Yes.", "<think>"),
        ("think", "<think>\r\nHm.\r\n</think>\r\n\r\nYes.", ""),
        ("mistral", "[THINK]Hm.[/THINK]Yes.", ""),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>Yes.", ""),
        ("seed-oss", "<seed:think>Hm.</seed:think>Yes.", ""),
        (
            "kimi-k3",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|>",
            "<|open|>think<|sep|>",
        ),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
            "",
        ),
        ("harmony", "<think>Hm.</think>Yes.", ""),
    ],
)
@pytest.mark.parametrize("leaked", [False, True])
def test_thinking(scan, format, text, tail, leaked):
    reply = scan(format, text, prompt_tail=tail, leaked=leaked)
    assert reply.reasoning == "Hm."
    assert reply.content == "Yes."


def test_a_call_ends_unclosed_thinking_only_where_the_format_says_so(scan):
    reply = scan("qwen-xml", f"<think>Hm.\n{QWEN}\n</think>Done.")
    assert reply.reasoning == "Hm."
    assert reply.calls == [PARIS]
    assert reply.content == "Done."
    reply = scan("hermes", f"<think>Hm.\n{HERMES}")
    assert reply.reasoning == f"Hm.\n{HERMES}"
    assert reply.all_calls == []


TAGGED = {"qwen-xml": QWEN, "glm": GLM, "deepseek": dsml("tool_calls")}
NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("format", "right", "damaged"),
    [
        ("qwen-xml", "</parameter>", "</parameter>\n</parameter>"),
        ("qwen-xml", "</parameter>", "</parameter>\n<exact>true</exact>"),
        ("qwen-xml", "</parameter>", "</parameter>\n<days>\n3\n</parameter>"),
        ("qwen-xml", "</parameter>", '</parameter>\n<parameter name="other">\n3\n</parameter>'),
        ("qwen-xml", "</parameter>", "</content>"),
        ("qwen-xml", "</parameter>", "</parameter"),
        ("qwen-xml", "</parameter>", "</city>\n<parameter=days>\n3\n</parameter>"),
        ("qwen-xml", "</function>\n</tool_call>", f"</invoke>\n</tool_call>\n{NOW}"),
        ("glm", "</arg_value>", "</arg_value></arg_value>"),
        ("glm", "</arg_value>", "</arg_value>days</arg_key><arg_value>3</arg_value>"),
        ("glm", "</arg_value>", "</arg_value><arg_key>days<arg_value>3</arg_value>"),
        ("glm", "</arg_value>", "</arg_value><arg_value>3</arg_value>"),
        ("glm", "</arg_value>", "</arg_value><arg_key>days</arg_key>"),
        ("glm", "</arg_value>", "</arg_key>"),
        ("deepseek", "</｜DSML｜parameter>", "</parameter>"),
        ("deepseek", "</｜DSML｜parameter>", "</｜DSML｜parameter>\n</｜DSML｜parameter>"),
    ],
)
@pytest.mark.parametrize("leaked", [False, True])
def test_damaged_markup_does_not_end_up_in_an_argument(scan, format, right, damaged, leaked):
    reply = scan(format, TAGGED[format].replace(right, damaged), leaked=leaked)
    assert reply.calls == []
    assert [call.name for call in reply.invalid] == ["weather"]


@pytest.mark.parametrize(
    ("format", "value"),
    [
        ("qwen-xml", "</parameter>"),
        ("qwen-xml", "End it with </parameter>"),
        ("qwen-xml", '<parameter name="a">\n1\n</parameter>'),
        ("qwen-xml", "  <b>bold</b>\n</div>"),
        ("glm", "End it with </arg_value>"),
        ("glm", "a</arg_value>b"),
        ("glm", "a</arg_value><arg_key>b"),
    ],
)
def test_a_well_closed_value_may_quote_closing_tags(scan, format, value):
    assert scan(format, TAGGED[format].replace("Paris", value)).calls == [("weather", {"city": value})]
