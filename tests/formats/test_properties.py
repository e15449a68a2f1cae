"""For every format: write random calls, cut the text anywhere, and read them back."""

import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.families import every_format
from toolwire.formats.grammars import Elements, Tagged
from toolwire.formats.grammars.base import JSON_TYPES
from toolwire.formats.grammars.literals import GEMMA_QUOTE
from toolwire.formats.writing import PastCall, write_calls

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=20)


def markers_of(format):
    sample = write_calls(format, [PastCall("f", {"k": "v"})])
    found = re.findall(r"<[^<>]*>|\[[A-Z_]+\]", sample) + [span.closers[0] for span in format.thinking]
    # Gemma has no way to write its own quote.
    return [marker for marker in found if marker not in (GEMMA_QUOTE, "<escape>")]


def texts(format):
    """Any Unicode, quotes and markers. In a raw value, a closer right before the next tag is its end."""
    is_raw = isinstance(format.blocks[0].forms[0].grammar, Tagged | Elements)
    piece = st.text(max_size=4) | st.sampled_from([*"\"'\\`{}[]()\n", "```", '"""', *markers_of(format)])
    return st.lists(piece, max_size=5).map(("~" if is_raw else "").join).map(lambda text: text + "." * is_raw)


def calls(format):
    scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
    values = st.recursive(
        scalars | texts(format),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
        max_leaves=3,
    )
    arguments = st.dictionaries(st.sampled_from(["a", "from", "two_words", "名"]), values, max_size=3)
    names = st.lists(st.sampled_from(["f", "get-it", "ns.run_2"]), min_size=1, max_size=2, unique=True)
    return names.flatmap(
        lambda names: st.tuples(*(st.builds(PastCall, st.just(n), arguments, st.just("id")) for n in names))
    )


def tools_for(calls):
    def parameters(call):
        return {"properties": {key: {"type": JSON_TYPES[type(value)]} for key, value in call.args.items()}}

    return [{"type": "function", "function": {"name": c.name, "parameters": parameters(c)}} for c in calls]


@every_format
@seeded
@given(data=st.data(), leaked=st.booleans())
def test_calls_come_back_however_the_text_is_cut(scan_once, format, data, leaked):
    written = data.draw(calls(format))
    text = write_calls(format, written, defused=False)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(text)), max_size=12)) | {0, len(text)})
    for chunks in ([text[start:end] for start, end in pairwise(cuts)], text):
        reply = scan_once(format, chunks, tools=tools_for(written), leaked=leaked)
        assert reply.calls == [(call.name, call.args) for call in written]
        assert reply.content == ""
        assert reply.invalid == []
        assert not any(call.repairs for call in reply.all_calls)


@every_format
@settings(seeded, max_examples=6)
@given(data=st.data())
def test_no_prefix_gives_a_partial_call(scan_once, format, data):
    written = data.draw(calls(format))
    text, whole = write_calls(format, written, defused=False), [(call.name, call.args) for call in written]
    for end in range(len(text)):
        reply = scan_once(format, [text[:end]], "length", tools=tools_for(written))
        assert reply.calls == whole[: len(reply.calls)]


@every_format
@pytest.mark.parametrize("leaked", [False, True])
@pytest.mark.parametrize("finish", ["stop", "length", None])
def test_a_call_cut_within_its_arguments_is_invalid_and_keeps_its_text(scan, format, leaked, finish):
    text = write_calls(format, [PastCall("weather", {"city": "San Francisco"}, "id")]).partition("cisco")[0]
    reply = scan(format, text, finish, leaked=leaked)
    [call] = reply.all_calls
    assert call.name == "weather"
    assert call.args is None
    assert reply.content == ""
    assert call.raw.endswith("San Fran")
    assert "cut off" in call.reason


@every_format
@seeded
@given(data=st.data())
def test_an_endpoints_text_is_unchanged_when_no_tools_are_bound(scan, format, data):
    unbound = write_calls(format, [PastCall("unbound", {"a": "b"})])
    pieces = st.lists(texts(format) | st.sampled_from([unbound, " ", "\n"]), max_size=4)
    text = "Well." + "".join(data.draw(pieces))
    reply = scan(format, text, leaked=True, tools=None)
    assert reply.all_calls == []
    assert reply.content == text or format.channels
    assert scan(format, text, leaked=True).calls == []
