"""When events come out, and the limits."""

import sys

import pytest

from tests.formats.families import every_format
from tests.support.requests import schemas_of
from toolwire.core.errors import LimitError, UsageError
from toolwire.core.events import CallProgress, ReasoningDelta, TextDelta
from toolwire.core.limits import Limits
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner
from toolwire.formats.writing import PastCall, write_calls


def test_text_is_held_only_while_it_could_be_a_marker():
    scanner = TextScanner(resolve_format("hermes"), {})
    assert scanner.feed("<thi") == []
    assert scanner.feed("nk>Hm") == [ReasoningDelta("Hm")]
    assert scanner.feed("</think>1 <") == [TextDelta("1")]
    assert scanner.feed("t") == []
    assert scanner.feed("x") == [TextDelta(" <tx")]
    assert scanner.end("stop") == []


def test_a_mention_of_the_opener_does_not_stall_an_endpoints_text(tools):
    scanner = TextScanner(resolve_format("hermes"), schemas_of(tools), leaked=True)
    events = scanner.feed("The <tool_call> tag")
    assert "".join(event.text for event in events) == "The <tool_call> tag"


def test_a_json_answer_streams_as_soon_as_it_cannot_be_a_call(tools):
    scanner = TextScanner(resolve_format("llama"), schemas_of(tools), leaked=True)
    assert "".join(event.text for event in scanner.feed('{"city": "Par')) == '{"city": "Par'


@every_format
@pytest.mark.parametrize("leaked", [False, True])
def test_each_argument_delta_is_reported_at_once(tools, format, leaked):
    calls = [PastCall("now", {}, "a"), PastCall("weather", {"city": "Ah, HERE"}, "b")]
    before, after = write_calls(format, calls).split("HERE")
    scanner = TextScanner(resolve_format(format), schemas_of(tools), leaked=leaked)
    scanner.feed(before)
    for delta in ("Par", "is, ", "法国"):
        assert scanner.feed(delta) == [CallProgress(1, "weather", delta)]
    scanner.feed(after)
    assert scanner.calls == []
    scanner.end("stop")
    assert scanner.calls[1].args == {"city": "Ah, Paris, 法国"}


@every_format
def test_long_arguments_are_refused_before_their_end(tools, format):
    scanner = TextScanner(resolve_format(format), schemas_of(tools), limits=Limits(argument_chars=500))
    scanner.feed(
        write_calls(format, [PastCall("weather", {"city": "HERE"}, "a")]).split("HERE")[0] + "x" * 300
    )
    with pytest.raises(LimitError, match="argument_chars=500"):
        scanner.feed("x" * 300)


@every_format
def test_nesting_is_limited(scan, format):
    text = write_calls(format, [PastCall("weather", {"tags": [[[1]]]}, "a")])
    assert scan(format, text, limits=Limits(nesting=4)).calls
    with pytest.raises(LimitError, match="nesting=3"):
        scan(format, text, limits=Limits(nesting=3))


@every_format
def test_the_number_of_calls_is_limited(scan, format):
    text = write_calls(format, [PastCall("now", {}, "a")] * 3)
    assert len(scan(format, text, limits=Limits(calls=3)).calls) == 3
    with pytest.raises(LimitError, match="calls=2"):
        scan(format, text, limits=Limits(calls=2))


@pytest.mark.parametrize("size", [1, 1000])
def test_of_two_limits_the_one_that_was_passed_first_is_reported(scan_once, size):
    text = '<tool_call>{"name": "weather", "arguments": {"city": "' + "x" * 99 + '", "tags": [[[[[['
    with pytest.raises(LimitError, match="argument_chars"):
        chunks = [text[at : at + size] for at in range(0, len(text), size)]
        scan_once("hermes", chunks, limits=Limits(argument_chars=60, nesting=2))


def test_limits_on_calls_do_not_touch_an_answer_in_json(scan):
    text = '{"name": "Alice", "family": ' + "[" * 200 + "]" * 200 + "}"
    assert scan("llama", text, leaked=True, limits=Limits(argument_chars=50)).content == text


@pytest.mark.parametrize(
    ("format", "piece"),
    [
        ("hermes", "<tool_call>"),
        ("hermes", "`a <tool_call>\n\n"),
        ("json", '`é```json{"name": "now", "arguments": {}}```'),
        ("glm", "<tool_call>now</tool_call></arg_value></tool_call>"),
        ("minicpm5", '<function name="now"<'),
        ("auto", '{"name": "now", "arguments": {"a": <x>{"name'),
    ],
)
def test_hostile_text_takes_steps_in_proportion_to_its_length(scan_once, format, piece):
    def steps(repeats):
        seen, previous = [], sys.getprofile()
        sys.setprofile(lambda frame, event, argument: seen.append(event))
        try:
            scan_once(format, [piece] * repeats, leaked=True, limits=Limits(calls=1000))
        finally:
            sys.setprofile(previous)
        return len(seen)

    steps(2)  # Compiles the markers.
    assert steps(200) < 4.4 * steps(50)


def test_a_scanner_serves_one_reply():
    scanner = TextScanner(resolve_format("hermes"), {})
    scanner.feed("Hello")
    scanner.end("stop")
    with pytest.raises(UsageError, match="new parser"):
        scanner.feed("again")
