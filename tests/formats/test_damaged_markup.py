"""Call markup is never an answer, however it is damaged, and ordinary text is never a call."""

import re

import pytest

from tests.formats.families import every_format
from toolwire.formats import format_for
from toolwire.formats.registry import resolve_format
from toolwire.formats.writing import PastCall, write_calls

PARIS = ("weather", {"city": "Paris"})
FIRST = PastCall("weather", {"city": "Saint Malo", "days": 3}, "id1")
SECOND = PastCall("weather", {"city": "Rome"}, "id2", 2)
MARKER = re.compile(r"(?:\]<\]minimax\[>\[)?<[^<>]*>|\[[A-Z_]+\]")
JSON = '{"name": "weather", "arguments": {"city": "Paris"}}'


def damages(marker):
    """The marker lost, doubled, misspelt, without a bracket, with other bars and with other brackets."""
    word = re.search(r"[A-Za-z]{3,}(?![^<]*\[>)", marker)
    misspelt = marker[: word.end() - 1] + marker[word.end() :] if word else marker
    variants = ["", misspelt, marker[1:], marker[:-1], marker.replace("/", "")]
    # A raw value may start or end with a tag, so a doubled <arg_value> is well formed.
    variants += [] if re.fullmatch(r"<[\w|]*arg_value[:\w]*>|<\|(sep|close)\|>", marker) else [marker * 2]
    variants += [re.sub("[|｜]", bar, marker) for bar in ("|", "｜｜", "‖", "")]
    variants += [marker.translate(str.maketrans("<>[]", brackets)) for brackets in ("[]<>", "()()")]
    return [variant for variant in dict.fromkeys(variants) if variant != marker]


def check_damaged_calls(scan, format, calls, before, leaked):
    text, meant = write_calls(format, calls), [(call.name, call.args) for call in calls]
    failures = []
    for marker in MARKER.finditer(text):
        for damage in damages(marker[0]):
            damaged = before + text[: marker.start()] + damage + text[marker.end() :]
            reply = scan(format, damaged, leaked=leaked)
            # Where a marker is all that there was, only bare JSON is left, which is not markup.
            is_markup = len(MARKER.findall(text)) > len(calls)
            if any(call not in meant for call in reply.calls) or (
                is_markup and reply.calls != meant and not reply.invalid
            ):
                failures.append((damaged, reply))
    assert failures == []


@every_format
def test_a_call_with_one_damaged_marker_is_the_same_call_or_invalid(scan_once, format):
    check_damaged_calls(lambda f, text, **how: scan_once(f, [text], **how), format, [FIRST], "", leaked=True)


@pytest.mark.sweep
@every_format
@pytest.mark.parametrize("leaked", [False, True])
@pytest.mark.parametrize("before", ["", "One moment.\n\n", "I will look it up now "])
@pytest.mark.parametrize("calls", [[FIRST], [FIRST, SECOND], [PastCall("now", {}, "id1")]], ids=len)
def test_the_same_holds_after_text_beside_other_calls_and_in_any_chunks(scan, format, calls, before, leaked):
    # In a format with no block, <function name="now"> by itself could as well be a mention.
    if calls[0].args or format.blocks[0].open:
        check_damaged_calls(scan, format, calls, before, leaked)


def dsml(bar):
    return write_calls(resolve_format("deepseek"), [PastCall(*PARIS)]).replace("｜", bar)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", f"{JSON}\n</tool_call>"),
        ("hermes", f"<toolcall>{JSON}</tool_call>"),
        ("hermes", f"<tools>\n{JSON}\n</tools>"),
        ("hermes", f"[tool_call]{JSON}[/tool_call]"),
        ("hermes", f"<tool_call\n{JSON}\n</tool_call>"),
        ("hermes", f"<tool_call>{JSON}<tool_call>"),
        ("hermes", '<tool_call>weather(city="Paris")</tool_call>'),
        ("qwen-xml", '<tool_call><function=weather>{"city": "Paris"}</function></tool_call>'),
        (
            "qwen-xml",
            "<function=weather><parameter=city>Paris</parameter><parameter=days>\n</parameter></function>",
        ),
        ("deepseek", dsml("|")),
        ("deepseek", dsml("｜｜")),
        ("deepseek", dsml(" | ")),
        ("deepseek", dsml("｜").partition("\n")[2]),
        ("deepseek", dsml("｜").replace("tool_calls", "toolcalls")),
        ("deepseek", dsml("｜").replace(' string="true"', "")),
        ("glm", "<tool_call>weather<arg_key>city</arg_key>Paris</arg_value></tool_call>"),
        ("glm", "<tool_cal>weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>"),
        ("gemma4", '<|tool_call>call:weather{city:Paris<|"|>}<tool_call|>'),
        ("gemma4", '<|tool_call>call:weather(city="Paris")<tool_call|>'),
        ("gemma4", 'call:weather{city:<|"|>Paris<|"|>}<tool_call|>'),
        ("lfm2", '[weather(city="Paris")]<|tool_call_end|>'),
        ("mistral", '[TOOL_CALL]weather[ARGS]{"city": "Paris"}'),
    ],
)
@pytest.mark.parametrize("before", ["", "Checking.\n"])
def test_damage_with_one_reading_is_repaired_and_leaves_no_markup(scan, format, text, before):
    reply = scan(format, before + text, leaked=True)
    assert reply.calls == [PARIS]
    assert reply.invalid == []
    assert reply.content.strip() == before.strip()
    assert reply.all_calls[0].repairs


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("glm", "weather<arg_key>city</arg_key><arg_value>Paris</arg_value></tool_call>"),
        ("mistral", 'weather{"city": "Paris"}'),
        ("mistral-v3", f"[{JSON}]"),
        ("harmony", 'commentary to=functions.weather json{"city": "Paris"}'),
        ("inkling", f"weather<|content_invoke_tool_json|>{JSON}<|end_message|>"),
    ],
)
def test_a_reply_that_is_a_call_without_its_first_markers_is_read(scan, format, text):
    reply = scan(format, text, leaked=True)
    assert reply.calls == [PARIS]
    assert reply.invalid == []


@pytest.mark.parametrize(
    ("format", "text", "reason"),
    [
        ("hermes", "<tool_call>", "holds no call"),
        ("hermes", "<tool_call>\n<tool_call>\n<tool_call>", "holds no call"),
        ("hermes", "Wait.\n<tool_call></tool_call>", "holds no call"),
        ("hermes", "<tool_call>\nIt is sunny.", "not written in the expected format"),
        ("hermes", "I will <tool_call>weather in Paris</tool_call>", "not written in the expected format"),
        ("hermes", f"{JSON[:-1]}</tool_call>", "not written in the expected format"),
        ("hermes", '<tool_call>{"name": "weather", "arguments": {"city": "P}}</tool_call>', "never closed"),
        ("gemma4", '<|tool_call>call:weather{note:a,city:b<|"|>}<tool_call|>', "not valid JSON"),
        ("gemma4", "call:weather{city:Paris}", "not valid JSON"),
        (
            "glm",
            "<tool_call>weather<arg_key>city</arg_key>arg_value>P</arg_value></tool_call>",
            "do not match",
        ),
        ("glm", "xweather<arg_key>city</arg_key><arg_value>P</arg_value></tool_call>", "no tool called"),
        ("llama", '{"name": "search", "parameters": {"query": "Paris"}}', "no tool called 'search'"),
    ],
)
def test_other_damage_is_an_invalid_call_with_a_true_reason(scan, format, text, reason):
    [call] = scan(format, text, leaked=True).all_calls
    assert reason in call.reason


def test_a_call_without_its_opener_needs_its_required_arguments(scan):
    tools = [
        {"function": {"name": "weather", "parameters": {"properties": {"day": {}}, "required": ["day"]}}}
    ]
    [call] = scan("deepseek", dsml("｜").partition("\n")[2], leaked=True, tools=tools).all_calls
    assert "the argument 'day'" in call.reason


def test_a_raw_value_is_typed_by_the_tool_and_the_key_that_are_meant(scan):
    text = "<tool_call>Weather<arg_key>City</arg_key><arg_value>42</arg_value></tool_call>"
    assert scan("glm", text, leaked=True).calls == [("Weather", {"City": "42"})]


ORDINARY = [
    "The weather (now) is fine: weather[0], now(), and weather {a: 1} are just words.",
    'if weather(city="Paris") < limit: return [weather(city="Rome")]',
    f"A call looks like {JSON} in many models.",
    f"<example>{JSON}</example>",
    '{"name": "Alice", "arguments": {"for": 1}} is a debater.',
    "Put the call between <tool_call> and </tool_call>, or in <tool_call></tool_call> tags.",
    "<tool_call> and </tool_call> are the tags that call the weather tool.",
    'Write <tool_call>{"name": <function-name>, "arguments": <args>}</tool_call> to call one.',
    'found = re.findall(r"<tool_call>(.*?)</tool_call>", weather())',
    'I would write <function=weather> or <invoke name="weather"> here, then [TOOL_CALLS] and [ARGS].',
    '<ul>\n<li><a href="/weather">weather</a></li>\n</ul>\n<parameter name="days">3</parameter>',
    ">>> weather(city='Paris')\n'sunny'\n>>> {'a': 1}",
    "Action: call the weather office to=morrow.\n[weather](https://example.com) | now |",
    f"It said [&lt;tool_call>{JSON}&lt;/tool_call> to me.",
    "weather is what you get, and now is when.",
]


@every_format
def test_ordinary_prose_and_code_are_never_a_call(scan, format):
    for text in ORDINARY:
        if not (format.name == "json" and JSON in text):
            reply = scan(format, text, leaked=True)
            assert reply.content == text
            assert reply.all_calls == []


def test_a_real_call_after_text_that_was_tried_as_one_is_read(scan):
    before = '{"name": "weather", "arguments": {"city": "never closed.\n'
    reply = scan("hermes", f"{before}<tool_call>{JSON}</tool_call>", leaked=True)
    assert reply.content == before.strip()
    assert reply.calls == [PARIS]


def test_only_a_family_that_writes_bare_json_is_read_so(scan):
    coder = format_for("qwen2.5-coder:14b")
    for text in (JSON, f"```json\n{JSON}\n```", f"<tool_call>{JSON}</tool_call>"):
        assert scan(coder, text, leaked=True).calls == [PARIS]
    assert scan(coder, f"For example: {JSON}", leaked=True).all_calls == []
    assert scan(format_for("qwen2.5:14b"), JSON, leaked=True).content == JSON


@pytest.mark.parametrize("start", ["<think>", ""])
@pytest.mark.parametrize("rest", [" But I know it.</think>", "\n</think>\n"])
def test_a_call_that_is_weighed_in_thinking_beside_an_answer_is_not_made(scan, start, rest):
    call = write_calls(resolve_format("qwen-xml"), [PastCall(*PARIS)])
    reply = scan("qwen-xml", f"{start}I could write\n{call}{rest}It is sunny.", leaked=True)
    assert reply.all_calls == []
    assert "Paris" in reply.reasoning
    assert reply.content.endswith("It is sunny.")


@every_format
def test_an_unknown_model_leaks_in_any_format_whose_markers_are_unmistakable(scan, format):
    call = write_calls(format, [FIRST])
    reply = scan("auto", f"<think>Hm.</think>Checking.\n{call}", leaked=True)
    assert reply.reasoning == "Hm."
    if format.blocks[0].bare:
        assert reply.content == f"Checking.\n{call}"
        assert reply.all_calls == []
    else:
        assert reply.content == "Checking.\n"
        assert reply.calls == [FIRST[:2]]
        assert reply.invalid == []
