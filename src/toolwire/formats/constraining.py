"""A format's calls to given tools, as a grammar in llguidance's dialect of Lark."""

from collections.abc import Sequence

from toolwire.core.arguments.schema import Schema
from toolwire.core.conversation import Tool
from toolwire.formats.description import Block, CallForm, Format
from toolwire.formats.grammars import NoArguments
from toolwire.formats.grammars.rules import OPTIONAL_SPACE as SPACE
from toolwire.formats.grammars.rules import Rules, fixed_text, literal
from toolwire.formats.markers import fill

_NO_PARAMETERS = {"type": "object", "properties": {}}
_HARMONY_ANALYSIS = "<|channel|>analysis<|message|>"
_HARMONY_FINAL = "<|channel|>final<|message|>"
_HARMONY_START = "<|start|>assistant"


def call_grammar(format: Format, tools: Sequence[Tool], *, forced: bool, prompt_tail: str = "") -> str:
    """The grammar of one block of calls, from its opener on.

    With `forced`, the grammar of a whole reply that has to make a call, its thinking included.
    """
    rules = Rules()
    if format.channels:
        calls = rules.any_of(_harmony_call(rules, tool) for tool in tools)
    else:
        blocks = format.blocks[:1] if forced else format.blocks
        calls = rules.any_of(_block(rules, block, tools, may_be_empty=not forced) for block in blocks)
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
    """The grammar of the thinking that may come before the constrained part of a reply."""
    if format.channels:
        return f"({literal(_HARMONY_ANALYSIS)} {rules.up_to('<|end|>')} {literal(_HARMONY_START)})?"
    tail = prompt_tail.rstrip()
    preamble = " ".join(f"{literal(marker)}?" for marker in format.before_calls)
    if opened := next((span for span in format.thinking if tail.endswith(span.open)), None):
        return f"{rules.up_to(opened.closers[0])} {preamble}"
    spans = (f"{literal(span.open)} {rules.up_to(span.closers[0])}" for span in format.thinking)
    return f"({SPACE} {rules.any_of(spans)})? {preamble}"


def _block(rules: Rules, block: Block, tools: Sequence[Tool], *, may_be_empty: bool) -> str:
    forms = [form for form in block.forms if not (form.repair or isinstance(form.grammar, NoArguments))]
    one = rules.any_of(_call(rules, form, tool) for form in forms for tool in tools)
    listed = f'"[" {SPACE} {one} ({SPACE} "," {SPACE} {one})* {SPACE} "]"'
    if block.holds == "all":
        body = f"{one} ({SPACE} {one})*"
    elif block.holds == "list":
        # A model that has opened a list says with [] that no tool fits after all.
        body = f'({listed} | "[]")' if may_be_empty and not block.bare else listed
    else:
        body = one
    gap = SPACE if block.open else ""
    closing = f"{SPACE} {fixed_text(block.close.strip())}" if block.close else ""
    return f"{fixed_text(block.open.strip())} {gap} {body} {closing}"


def _call(rules: Rules, form: CallForm, tool: Tool) -> str:
    name = tool.name
    arguments = form.grammar.constrain(rules, name, tool.parameters or _NO_PARAMETERS)
    head, tail = fill(form.head, name=name), fill(form.tail, name=name).rstrip()
    return f"{fixed_text(head)} {arguments} {fixed_text(tail)}"


def _harmony_call(rules: Rules, tool: Tool) -> str:
    parameters = tool.parameters or _NO_PARAMETERS
    recipient = literal(f"to=functions.{tool.name}")
    channel = '"<|channel|>" ("commentary" | "analysis")'
    address = f'(" "? {recipient} {channel} | {channel} " " {recipient})'
    header = f'{address} " "? "<|constrain|>"? "json"? "<|message|>"'
    return f"{literal(_HARMONY_START)}? {header} {rules.json_value(parameters, parameters)}"
