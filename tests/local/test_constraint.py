"""The constraint, on a real tokenizer, against a model that picks tokens at random or follows a script."""

import pytest

from toolwire.core.tools import read_tools

pytest.importorskip("jsonschema")
pytest.importorskip("llguidance")
pytest.importorskip("transformers")
pytest.importorskip("torch")

import jsonschema
import torch
from transformers import AutoTokenizer

from tests.formats.families import swept
from toolwire import parse_stream
from toolwire.core.errors import UsageError
from toolwire.formats import format_names
from toolwire.formats.registry import resolve_format
from toolwire.formats.writing import PastCall, write_calls
from toolwire.local.constraint import Constraint, Vocabulary

ORDER = {
    "type": "object",
    "properties": {
        "item": {"type": "string"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "size": {"enum": ["small", "large"]},
        "gift": {"anyOf": [{"type": "boolean"}, {"type": "null"}]},
        "to": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": {"enum": ["a", "b"]}},
    },
    "required": ["item", "count"],
    "$defs": {"Place": {"type": "object", "properties": {"floor": {"enum": [1, 2]}}, "required": ["floor"]}},
}
SCHEMAS = {"order": ORDER, "ping": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
GOOD = {
    "item": 'a "té" 茶\nx',
    "count": 3,
    "size": "large",
    "gift": True,
    "to": {"floor": 2},
    "tags": ["a", "b"],
}
FORMATS = [swept(name, name) for name in format_names() if resolve_format(name).blocks]


@pytest.fixture(scope="module")
def vocabulary():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    # Larger models have tokens of their own for markers, special or not.
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>", ">(("])
    tokenizer.add_tokens(["[TOOL_CALLS]", "[ARGS]", '<|"|>', "<|channel|>", "｜DSML｜"], special_tokens=True)
    return Vocabulary(tokenizer, len(tokenizer) + 7, {tokenizer.eos_token_id})


class Wilful:
    """Scores the tokens that go on with `script` highest, the longest first, and then would like to stop."""

    def __init__(self, vocabulary, script):
        self.vocabulary = vocabulary
        self.script = script.encode()
        self.tokens = {piece: token for token, piece in enumerate(vocabulary.pieces)}
        self.random = torch.Generator().manual_seed(len(script))
        # Left to chance, a string would never end.
        self.enders = [self.tokens[piece] for piece in (b'"', b"}", b"]", b")")]

    def write(self, format, tools=TOOLS, forced=False, tail=""):
        constraint = Constraint(
            self.vocabulary, resolve_format(format), read_tools(tools), tail, forced=forced
        )
        written = b""
        for _ in range(600):
            token = constraint.choose(self.scores(written), lambda scores: int(scores.argmax()))
            if token in self.vocabulary.end_tokens:
                return written.decode(errors="replace")
            written += self.vocabulary.pieces[token]
        raise AssertionError(f"The reply does not end: {written!r}")

    def scores(self, written):
        scores = torch.rand(len(self.vocabulary.pieces), generator=self.random)
        scores[self.enders] += 1
        scores[list(self.vocabulary.end_tokens)] = 3
        rest = self.script[len(written) :] if self.script.startswith(written) else b""
        for size in range(1, min(len(rest), 16) + 1):
            if rest[:size] in self.tokens:
                scores[self.tokens[rest[:size]]] = 3 + size
        return scores


def spelt(format, *calls):
    return write_calls(resolve_format(format), [PastCall(name, args) for name, args in calls])


def valid_calls(text, format, tools=TOOLS, tail=""):
    reply = parse_stream([text], tools=tools, format=format, prompt_tail=tail)
    assert not reply.invalid_tool_calls, text
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    for call in reply.tool_calls:
        jsonschema.validate(call.args, {**schemas[call.name], "additionalProperties": False})
    return [(call.name, call.args) for call in reply.tool_calls]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("forced", [False, True])
def test_right_calls_are_left_alone(vocabulary, format, forced):
    script = spelt(format, ("order", GOOD), ("ping", {}))
    assert Wilful(vocabulary, script).write(format, forced=forced) == script


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "wrong", [{"count": 77}, {"count": 2, "size": "huge"}, {"count": 2, "colour": 1}, {}]
)
def test_wrong_arguments_cannot_be_written(vocabulary, format, wrong):
    tools = [{"type": "function", "function": {"name": "order", "parameters": without_free_text()}}]
    text = Wilful(vocabulary, spelt(format, ("order", wrong))).write(format, tools)
    assert valid_calls(text, format, tools)


def test_a_unicode_escape_is_left_alone(vocabulary):
    script = spelt("hermes", ("order", {**GOOD, "item": "m³"})).replace("³", "\\u00b3")
    assert Wilful(vocabulary, script).write("hermes") == script


def without_free_text():
    properties = {key: schema for key, schema in ORDER["properties"].items() if key != "item"}
    return {**ORDER, "properties": properties, "required": ["count"]}


@pytest.mark.parametrize("format", FORMATS)
def test_a_forced_call_is_made_by_a_model_that_would_rather_chat(vocabulary, format):
    tools = [{"type": "function", "function": {"name": "order", "parameters": without_free_text()}}]
    model = Wilful(vocabulary, "No, thank you.")
    model.enders += [model.tokens[b"</think>"], model.tokens[b"[TOOL_CALLS]"]]
    assert valid_calls(model.write(format, tools, forced=True), format, tools)


@pytest.mark.parametrize("format", ["hermes", "smollm2", "qwen-xml", "mistral", "harmony", "gemma4"])
def test_an_unknown_tool_cannot_be_called(vocabulary, format):
    text = Wilful(vocabulary, spelt(format, ("delete_all", {}))).write(format, TOOLS[1:])
    assert {name for name, _ in valid_calls(text, format)} == {"ping"}


def test_pythons_own_quotes_are_left_alone(vocabulary):
    script = r"""<|tool_call_start|>[order(item='it\'s "茶"\n', count=3)]<|tool_call_end|>"""
    assert Wilful(vocabulary, script).write("lfm2") == script
    assert valid_calls(script, "lfm2") == [("order", {"item": 'it\'s "茶"\n', "count": 3})]


def test_a_forced_model_may_finish_its_thinking_first(vocabulary):
    script = "I should not call anything.</think>\n\nHello."
    text = Wilful(vocabulary, script).write("hermes", TOOLS[1:], forced=True, tail="<think>\n")
    assert text.startswith("I should not call anything.</think>")
    assert valid_calls(text, "hermes", tail="<think>\n") == [("ping", {})]


@pytest.mark.parametrize(
    ("format", "script"),
    [
        ("hermes", "Plain text, 茶."),
        ("hermes", "<think>Perhaps <tool_call>junk</tool_call></think>No."),
        ("hermes", "Write `<tool_call>junk</tool_call>`."),
        ("llama", '{"name": "Alice", "age": 3}'),
        ("smollm2", "<tool_call>[]</tool_call>"),
    ],
)
def test_what_is_no_call_stays_free(vocabulary, format, script):
    assert Wilful(vocabulary, script).write(format) == script


def test_a_token_that_opens_a_call_and_spoils_it_is_taken_back(vocabulary):
    model = Wilful(vocabulary, "<minimax:tool_call>((nonsense")
    assert valid_calls(model.write("minimax-m2", TOOLS[1:]), "minimax-m2")


def test_a_schema_that_cannot_be_held_names_the_way_out(vocabulary):
    impossible = {"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}, "required": ["a"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": impossible}}]
    with pytest.raises(UsageError, match="constrain=False"):
        Constraint(vocabulary, resolve_format("hermes"), read_tools(tools), "", forced=False)
