"""A format's calls to given tools, as a grammar in llguidance's dialect of Lark."""

import re
from collections.abc import Sequence

from toolwire.formats.description import Block, Call, Format
from toolwire.formats.lark_values import SPACE, Rules, Schema, literal
from toolwire.formats.markers import fill
from toolwire.formats.writing import dump

_FIELDS = {"{index}": "/[0-9]{1,4}/", "{id}": "/[A-Za-z0-9_-]{1,40}/"}
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_START = "<|start|>assistant"


def call_grammar(format: Format, tools: Sequence[Schema], *, forced: bool, prompt_tail: str = "") -> str:
    """The grammar of one block of calls from its opener on; if `forced`, of a reply that has to make one."""
    rules, functions = Rules(), [tool["function"] for tool in tools]
    if format.channels:
        calls = rules.any_of(_harmony_call(rules, function) for function in functions)
    else:
        blocks = format.blocks[:1] if forced else format.blocks
        calls = rules.any_of(_block(rules, block, functions, may_be_empty=not forced) for block in blocks)
    if forced:
        calls = f"{_thinking(rules, format, prompt_tail)} {SPACE} {calls}"
    return rules.grammar(calls)


def answer_grammar(format: Format, schema: Schema, prompt_tail: str = "") -> str:
    """The grammar of a reply whose content is a JSON value that fits `schema`."""
    rules = Rules()
    opening = (
        f"{_thinking(rules, format, prompt_tail)} {literal(_HARMONY_FINAL) if format.channels else SPACE}"
    )
    return rules.grammar(f"{opening} {rules.json_value(schema, schema)}")


def _thinking(rules: Rules, format: Format, prompt_tail: str) -> str:
    """A model that is held to a form may still think first."""
    if format.channels:
        return f"({literal(_HARMONY_ANALYSIS)} {rules.up_to('<|end|>')} {literal(_HARMONY_START)})?"
    tail = prompt_tail.rstrip()
    preamble = " ".join(f"{literal(marker)}?" for marker in format.before_calls)
    if opened := next((span for span in format.thinking if tail.endswith(span.open)), None):
        return f"{rules.up_to(opened.closers[0])} {preamble}"
    spans = (f"{literal(span.open)} {rules.up_to(span.closers[0])}" for span in format.thinking)
    return f"({SPACE} {rules.any_of(spans)})? {preamble}"


def _block(rules: Rules, block: Block, functions: Sequence[Schema], *, may_be_empty: bool) -> str:
    spellings = [call for call in block.calls if not call.repair and call.head != call.template]
    one = rules.any_of(_call(rules, call, function) for call in spellings for function in functions)
    listed = f'"[" {SPACE} {one} ({SPACE} "," {SPACE} {one})* {SPACE} "]"'
    if block.holds == "all":
        body = f"{one} ({SPACE} {one})*"
    elif block.holds == "list":
        # A model that has opened a list says with [] that no tool fits after all.
        body = f'({listed} | "[]")' if may_be_empty and not block.bare else listed
    else:
        body = listed if block.calls[0].grammar == "python" else one
    gap = SPACE if block.open else ""
    closing = f"{SPACE} {_text(block.close.strip())}" if block.close else ""
    return f"{_text(block.open.strip())} {gap} {body} {closing}"


def _call(rules: Rules, call: Call, function: Schema) -> str:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    head, tail = _text(fill(call.head, name=function["name"])), _text(call.tail.rstrip())
    if call.grammar == "tagged":
        body = _tagged(rules, call, parameters)
    elif call.grammar == "python":
        body = rules.python_arguments(parameters)
    elif call.grammar == "gemma":
        body = rules.gemma_value(parameters, parameters)
    else:
        body = rules.json_value(parameters, parameters)
    if call.enveloped:
        name, key = literal(dump(function["name"])), literal(dump(call.arguments_key))
        members = ['"{"', literal('"name"'), '":"', name, '","', key, '":"', body, '"}"']
        body = f" {SPACE} ".join(members)
    return f"{head} {body} {tail}"


def _tagged(rules: Rules, call: Call, parameters: Schema) -> str:
    before, _, after = call.argument.partition("{value}")
    closer = after.rstrip()

    def argument(key: str, schema: object) -> str:
        """One argument. `key` is a piece of grammar, and so are the parts that come back."""
        choices = []
        for kind, value in rules.raw_values(schema, parameters, closer):
            stated = call.string_types[kind != "string"] if call.string_types else kind
            start, _, end = fill(before, type=stated).partition("{key}")
            line_break = literal(end[len(end.rstrip()) :])
            choices.append(f"{_text(start)} {key} {_text(end.rstrip())} {line_break} {value}")
        return f"{rules.any_of(choices)} {SPACE}"

    if "properties" not in parameters:
        return f"({argument('/[A-Za-z0-9_-]{1,64}/', parameters.get('additionalProperties'))})*"
    required = parameters.get("required") or ()
    parts = []
    for key, schema in parameters["properties"].items():
        spelt = key.replace("&", "&amp;").replace('"', "&quot;") if call.escapes_keys else key
        parts.append(f"({argument(literal(spelt), schema)}){'' if key in required else '?'}")
    return " ".join(parts)


def _harmony_call(rules: Rules, function: Schema) -> str:
    parameters = function.get("parameters") or {"type": "object", "properties": {}}
    recipient = literal(f"to=functions.{function['name']}")
    channel = '"<|channel|>" ("commentary" | "analysis")'
    address = f'(" "? {recipient} {channel} | {channel} " " {recipient})'
    header = f'{address} " "? "<|constrain|>"? "json"? "<|message|>"'
    return f"{literal(_HARMONY_START)}? {header} {rules.json_value(parameters, parameters)}"


def _text(template: str) -> str:
    """A template's fixed text. Its line breaks are optional, as they are when it is read."""
    # Each tag is a token of its own: the lexer is greedy, and cannot go back into a longer one.
    pieces = filter(None, re.split(r"(\{index\}|\{id\}|\n+)|(?<=>)(?=<)", template))
    return " ".join(
        _FIELDS.get(piece) or (SPACE if piece[:1] == "\n" else literal(piece)) for piece in pieces
    )
