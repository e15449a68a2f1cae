"""`response_format`, also on a server that lacks schemas, or where a schema shuts out the tools."""

import re
from dataclasses import replace
from typing import Any

import msgspec

from toolwire.core.arguments.reading import read_call
from toolwire.core.arguments.validation import validate
from toolwire.core.conversation import (
    Call,
    InvalidToolCall,
    Json,
    Message,
    Request,
    Text,
    Thinking,
    Tool,
    ToolCall,
    to_json,
)
from toolwire.core.history.repair import Repair, Report, with_instruction
from toolwire.core.rules.asking import Flaw, fitted

_FENCED = re.compile(r"```(?:json5?|JSON)?(.*)```", re.DOTALL)


def wanted_schema(request: Request) -> Json | None:
    """The schema that `response_format` sets for the answer, if any."""
    wanted = request.options.get("response_format")
    if not (isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema")):
        return None
    return (wanted.get("json_schema") or {}).get("schema") or {"type": "object"}


def without_format(request: Request, report: Report) -> Request:
    """The model first gets to call its tools. `unformatted` then says whether its answer will do."""
    report(Repair("setting", 0, "response_format waits for the answer: it would shut out the tools"))
    options = {name: value for name, value in request.options.items() if name != "response_format"}
    return replace(request, options=options)


def in_json_mode(request: Request, schema: Json, report: Report) -> Request:
    if request.options["response_format"]["type"] == "json_object":
        return request
    report(Repair("setting", 0, "response_format sent as json_object, with its schema in the prompt"))
    options = {**request.options, "response_format": {"type": "json_object"}}
    return replace(request, messages=with_instruction(request.messages, _demand(schema)), options=options)


def unformatted(reply: Message, schema: Json) -> Flaw | None:
    """The flaw of an answer that was written without its schema, unless it fits all the same."""
    if reply.calls or reply.provider_fields.get("refusal"):
        return None
    value = read_json(reply.text)
    if isinstance(value, dict) and validate(value, schema).is_valid:
        return None
    return Flaw("unformatted", "the answer is not yet in the response format", _demand(schema))


def read_answer(text: str, described: Tool) -> Call:
    """Structured output, read and checked as the arguments of a call are."""
    answer = read_call("", described.name, text)
    return fitted(answer, described) if isinstance(answer, ToolCall) else answer


def misfit_answer(reply: Message, described: Tool) -> Flaw | None:
    """The flaw of structured output from a server that was given its schema, and has not enforced it."""
    if reply.calls or reply.provider_fields.get("refusal") or not reply.text.strip():
        return None
    answer = read_answer(reply.text, described)
    if not isinstance(answer, InvalidToolCall):
        return None
    feedback = (
        f"Your answer cannot be used: {answer.reason}. {_demand(described.parameters or {'type': 'object'})}"
    )
    return Flaw("invalid_answer", answer.reason, feedback, reply.text[:200])


def take_answer_from_reasoning(reply: Message) -> None:
    """Only for a reply that is nothing but one JSON value, which is then no reasoning."""
    if all(isinstance(part, Thinking) for part in reply.parts):
        text = unfenced(reply.reasoning)
        if isinstance(read_json(text), dict | list):
            reply.parts = [Text(text)]


def unfenced(text: str) -> str:
    """The JSON inside a text that is nothing but one code block. Any other text stays as it is."""
    fenced = _FENCED.fullmatch(text.strip())
    return fenced[1].strip() if fenced and read_json(fenced[1]) is not None else text


def take_answer_from_fence(reply: Message) -> None:
    """Some servers do not enforce a format, and their models then put the JSON into a code block."""
    if (text := unfenced(reply.text)) != reply.text:
        reply.parts = [*(part for part in reply.parts if not isinstance(part, Text)), Text(text)]


def read_json(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return None


def _demand(schema: Json) -> str:
    return f"Give your answer as JSON, and nothing else. It has to fit this schema: {to_json(schema)}"
