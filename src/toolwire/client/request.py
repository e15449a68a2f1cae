"""A request as its provider takes it: tools, history, settings, response format and constraint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import msgspec

from toolwire.client.model import Setup, Source
from toolwire.core.arguments.reading import read_call
from toolwire.core.arguments.validation import validate
from toolwire.core.conversation import (
    Call,
    InvalidToolCall,
    Json,
    Message,
    Part,
    Request,
    Text,
    Thinking,
    Tool,
    ToolCall,
    ToolChoice,
    text_message,
    to_json,
)
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import Repair, Report, fresh_id, repair_history, with_ends, with_instruction
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import TOKEN_CAPS, token_cap
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.providers.description import ConstraintKind
from toolwire.core.providers.schemas import closed_schema, grammar_schema, is_all_required
from toolwire.core.providers.thinking import thinking_fields, with_budget_below
from toolwire.core.providers.tools import fit_tools, legal_argument_names, message_with, tool_with
from toolwire.core.rules.asking import Flaw, SecondTry, fitted, second_try
from toolwire.formats.prompts import demand_for_a_call, write_prompt

# Settings: renamed, left out or moved into the allowed range. Each change is reported.


def fit_options(given: Json, provider: Provider, report: Report) -> Json:
    options = dict(given)

    def leave_out(name: str, reason: str) -> None:
        report(Repair("setting", 0, f"{name}={options.pop(name)!r} left out: {reason}"))

    for name, sent_name in provider.renamed_options.items():
        if name in options and sent_name:
            options[sent_name] = options.pop(name)
        elif name in options:
            leave_out(name, "the model refuses it")
    exclusive = [name for name in provider.exclusive_options if name in options]
    for name in exclusive[1:]:
        leave_out(name, f"the model refuses it beside {exclusive[0]}")
    for name in TOKEN_CAPS:
        if type(cap := options.get(name)) is int and cap > 0:
            taken = max(provider.least_tokens, min(cap, provider.most_tokens or cap))
            if taken != cap:
                options[name] = taken
                report(Repair("setting", 0, f"{name}={cap} sent as {taken}, the nearest that is allowed"))
                _keep_budget_below(taken, options, report)
    return options


def _keep_budget_below(cap: int, options: Json, report: Report) -> None:
    thinking = options.get("thinking")
    if (lowered := with_budget_below(thinking, cap)) is not thinking:
        options["thinking"] = lowered
        report(Repair("setting", 0, f"thinking sent as {lowered}, to fit the cap"))


# `tool_choice`, also for servers and models that do not honour it.


def honoured_by(request: Request, tool_choices: tuple[str, ...]) -> Request:
    """The nearest request that a server with these `tool_choices` accepts."""
    mode, name = request.tool_choice or ("auto", None)
    if ("named" if name else mode) in ("auto", *tool_choices):
        return request
    narrowed = replace(request, tools=request.allowed_tools, tool_choice=None)
    if not request.must_call:
        return narrowed
    if "required" in tool_choices:
        return replace(narrowed, tool_choice=ToolChoice("required"))
    return replace(narrowed, messages=with_instruction(request.messages, demand_for_a_call(narrowed.tools)))


# `response_format`, also on a server that lacks schemas, or where a schema shuts out the tools.

_FENCED = re.compile(r"```(?:json5?|JSON)?(.*)```", re.DOTALL)


def wanted_schema(request: Request) -> Json | None:
    """The schema that `response_format` sets for the answer, if any."""
    wanted = request.options.get("response_format")
    if not (isinstance(wanted, dict) and wanted.get("type") in ("json_object", "json_schema")):
        return None
    return (wanted.get("json_schema") or {}).get("schema") or {"type": "object"}


def without_format(request: Request, report: Report) -> Request:
    """The request without `response_format`, for a server on which a schema prevents tool calls.

    `unformatted` later checks the answer against that schema.
    """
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


def flaw_in_answer(reply: Message, described: Tool) -> Flaw | None:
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
    """Make the reasoning the answer, if the reply has only reasoning and that is a JSON object or array."""
    if all(isinstance(part, Thinking) for part in reply.parts):
        text = unfenced(reply.reasoning)
        if isinstance(read_json(text), dict | list):
            reply.parts = [Text(text)]


def unfenced(text: str) -> str:
    """The JSON inside a text that is nothing but one code block. Any other text stays as it is."""
    fenced = _FENCED.fullmatch(text.strip())
    return fenced[1].strip() if fenced and read_json(fenced[1]) is not None else text


def take_answer_from_fence(reply: Message) -> None:
    """Unwrap a JSON answer from its code block, which models add if the server enforces no format."""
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


# A second try under a constraint: the server can then decode only a valid call to an allowed tool.

_CALL_OR_WORDS = (
    'Write the call as JSON: {"name": ..., "arguments": {...}}. '
    'If you cannot make it, write {"answer": "..."} with what you have to say or ask.'
)
_WORDS = {
    "type": "object",
    "properties": {"answer": {"type": "string"}},
    "required": ["answer"],
    "additionalProperties": False,
}


def kind_for(
    provider: Provider, second: SecondTry, *, is_server: bool, is_prompted: bool
) -> ConstraintKind | None:
    """The kind of constraint that this provider can put on a second try, if any."""
    kind = provider.constraint
    can_force = "required" in provider.tool_choices and not is_prompted
    if kind is None or (kind == "schema" and not is_server):
        return None
    if is_server and provider.self_hosted and not can_force:
        return "schema"
    if kind == "schema" or (kind == "strict" and not is_prompted):
        return kind
    return "choice" if can_force and not second.may_answer else None


def next_kind(failed: ConstraintKind) -> Json:
    """The rules for an unknown server that has refused or ignored a constraint."""
    return {"constraint": None if failed == "schema" else "schema"}


def is_unknown(provider: Provider) -> bool:
    return provider.name == UNKNOWN.name


def by_choice(
    request: Request,
    wanted: list[Tool],
    given: Mapping[str, Tool],
    provider: Provider,
    kind: ConstraintKind,
    second: SecondTry,
) -> Request:
    """Constrain a second try through `tool_choice` and `strict`. `given` has the tools before fitting."""
    is_forced = not second.may_answer and "required" in provider.tool_choices
    # llama-server ignores a named choice, so a server that may be one gets only the wanted tools.
    if is_forced and len(wanted) == 1 < len(request.tools) and not is_unknown(provider):
        request = replace(request, tool_choice=ToolChoice("required", wanted[0].name))
    elif is_forced:
        request = replace(request, tools=wanted, tool_choice=ToolChoice("required"))
    # On vLLM and SGLang a forced choice constrains only the tool's name. `strict` constrains its arguments.
    if kind == "strict":
        takes_any = provider.self_hosted and not closed_maker_at(provider, request.model)
        request = replace(
            request, tools=[_strict(tool, given[tool.name], takes_any) for tool in request.tools]
        )
    return request


def by_schema(request: Request, tools: list[Tool], second: SecondTry) -> Request:
    """Constrain a second try through `response_format`, so that its text is a call to one of `tools`."""
    options = [_call_schema(tool) for tool in tools]
    if second.may_answer:
        options.append(_WORDS)
    described = {"name": "call", "schema": options[0] if len(options) == 1 else {"anyOf": options}}
    return replace(
        request,
        tool_choice=None,
        options={**request.options, "response_format": {"type": "json_schema", "json_schema": described}},
    )


def allowing_text(messages: list[Message]) -> list[Message]:
    """Add a user message that tells the model how to write a call, or an answer in words, as JSON.

    It is sent only when an answer is allowed, since the model has to be told that form. A forced call gets no
    instruction, because a small model would copy it into the arguments.
    """
    return [*messages, text_message("user", _CALL_OR_WORDS)]


def is_call_schema(body: Json) -> bool:
    """Whether a recorded request body has the schema of `by_schema`, in any protocol's place for one."""
    places = (body.get("text"), body.get("output_config"))
    wanted = [
        (body.get("response_format") or {}).get("json_schema"),
        *((p or {}).get("format") for p in places),
    ]
    schema = next((each.get("schema") for each in wanted if each), body.get("format"))
    first = schema.get("anyOf", [schema])[0] if isinstance(schema, dict) else {}
    return first.get("required") == ["name", "arguments"] and "enum" in first["properties"]["name"]


def read_json_reply(reply: Message) -> None:
    """Turn the JSON that `by_schema` asked for into a call or an answer. A server may have ignored it."""
    text = unfenced(reply.text).strip()
    if reply.calls or not text.startswith("{"):
        return
    part: Part
    match read_json(text):
        case {"name": str(name), "arguments": dict(arguments)}:
            part = read_call(fresh_id(), name, to_json(arguments))
        case {"answer": str(answer)}:
            part = Text(answer)
        case _:
            part = InvalidToolCall(fresh_id(), "unknown", text, "the call is cut off, or is not JSON")
    reply.parts = [*(other for other in reply.parts if not isinstance(other, Text)), part]
    if reply.tool_calls and reply.finish_reason == "stop":
        reply.metadata["finish_reason"] = "tool_calls"


def _strict(tool: Tool, given: Tool, takes_any_schema: bool) -> Tool:
    """The tool with `strict` set, if the provider allows that.

    A hosted provider refuses `strict` on a schema with an optional key, so such a tool stays as it is.
    """
    fields = {**(tool.fields or {}), "strict": True}
    if takes_any_schema:
        return replace(tool, fields=fields, parameters={"properties": {}, **grammar_schema(given.parameters)})
    is_free_form = given.parameters is not None and "properties" not in given.parameters
    if is_free_form or not is_all_required(tool.parameters or {}):
        return tool
    return replace(tool, fields=fields, parameters=closed_schema(tool.parameters or {}))


def _call_schema(tool: Tool) -> Json:
    arguments = grammar_schema(tool.parameters)
    return {
        "type": "object",
        "properties": {"name": {"enum": [tool.name]}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


# Fitting the whole request: tools, history, tool choice and settings.

_LONGEST_CACHED_TOOLS = 500_000  # Bytes. It bounds what the clients of a gateway can make it keep.
_FITTED_FIELDS = ("name", "parameters")
_NOT_IN_BODY = ("extra_headers", "extra_query", "timeout", "extra_body")


@dataclass(slots=True)
class Fitted:
    """A request as it goes out, and what its reply has to be read by.

    Attributes:
        tools: The functions, under each name that the model may use for them.
        argument_names: The real name of each argument that went out under another.
        constraint: What holds the reply to a valid call, on a second try.
        owed_schema: The schema that an answer has to fit, though the server was not given it.
    """

    request: Request
    tools: dict[str, Tool]
    argument_names: dict[str, str]
    constraint: ConstraintKind | None
    owed_schema: Json | None


def fit_request(request: Request, source: Source, setup: Setup, report: Report) -> Fitted:
    provider, text_format = setup.provider, setup.text_format
    prompted = text_format.format if not (text_format.leaked or source.writes_tools) else None
    second = second_try(request)
    kind = (
        kind_for(provider, second, is_server=source.is_server, is_prompted=bool(prompted)) if second else None
    )
    if second and second.may_answer and kind == "schema":
        request = replace(request, messages=allowing_text(request.messages))

    is_declared = not (prompted or source.writes_tools)
    keys = legal_argument_names(request.tools) if provider.strict_arguments and is_declared else {}
    sent, by_name = _with_tools_fitted(request, provider, keys, report, is_declared=is_declared)

    owed = None
    if (schema := wanted_schema(sent)) is not None:
        shuts_out_tools = provider.schema_beside_tools is False or (prompted and source.is_server)
        if sent.allowed_tools and shuts_out_tools:
            sent, owed = without_format(sent, report), schema
        elif not provider.takes_schema:
            sent = in_json_mode(sent, schema, report)

    if second and kind:
        wanted = [tool for tool in sent.tools if tool.is_function and by_name[tool.name].name in second.names]
        if kind == "schema":  # A grammar can hold the whole schema, whatever the prompt shows of it.
            sent = by_schema(sent, [replace(by_name[tool.name], name=tool.name) for tool in wanted], second)
        else:
            sent = by_choice(sent, wanted, by_name, provider, kind, second)
    if prompted:
        sent = replace(sent, messages=write_prompt(prompted, sent), tools=[], tool_choice=None)
    elif sent.tool_choice and is_declared:
        sent = honoured_by(sent, provider.tool_choices)
    return Fitted(sent, by_name, {sent_as: name for name, sent_as in keys.items()}, kind, owed)


def _with_tools_fitted(
    request: Request, provider: Provider, keys: dict[str, str], report: Report, *, is_declared: bool
) -> tuple[Request, dict[str, Tool]]:
    """Also fits the history, whose calls follow the tools' names, and the settings."""
    tools = [_with_extras(tool, request.model, provider) if tool.marks else tool for tool in request.tools]
    messages = request.messages
    if keys:
        tools, messages = [tool_with(keys, t) for t in tools], [message_with(keys, m) for m in messages]
    tools = _fitted_tools(tools, provider) if is_declared else tools
    _report_tools(request.tools, tools, report)
    names = {given.name: sent.name for given, sent in zip(request.tools, tools, strict=True)}
    # A model may also use the real name, which it can have from a system prompt.
    functions = (tool for tool in request.tools if tool.is_function)
    by_name = {name: tool for tool in functions for name in (names[tool.name], tool.name)}
    choice = request.tool_choice
    if choice and choice.name:
        choice = choice._replace(name=names[choice.name])
    messages = with_ends(repair_history(messages, provider, report, names), provider, report)
    options = fit_options(request.options, provider, report)
    return replace(request, messages=messages, tools=tools, tool_choice=choice, options=options), by_name


def _fitted_tools(tools: list[Tool], provider: Provider) -> list[Tool]:
    """Every request of an agent has the same tools, so what fitting changes in them is worked out once.

    They are known by their JSON and not by their identity, since a program may change a schema in place.
    """
    try:
        written = msgspec.json.encode([(tool.name, tool.parameters, tool.is_function) for tool in tools])
    except (TypeError, ValueError, RecursionError):
        return fit_tools(tools, provider)
    if len(written) > _LONGEST_CACHED_TOOLS:
        return fit_tools(tools, provider)
    fitted = list(tools)
    cached = _changes_to(written, provider.strict_names, tuple(provider.schema_rules))
    for at, changes in msgspec.json.decode(cached):
        fitted[at] = replace(fitted[at], **changes)
    return fitted


@lru_cache(maxsize=64)
def _changes_to(written: bytes, strict_names: bool, schema_rules: tuple[Any, ...]) -> bytes:
    """Each changed tool's place and new fields. As JSON, so that no request can alter them for the next."""
    tools = [
        Tool(name, parameters=schema, is_function=is_function)
        for name, schema, is_function in msgspec.json.decode(written)
    ]
    fitted = fit_tools(tools, Provider(strict_names=strict_names, schema_rules=schema_rules))
    changes = []
    for at, (tool, sent) in enumerate(zip(tools, fitted, strict=True)):
        if sent is not tool:
            changed = (name for name in _FITTED_FIELDS if getattr(sent, name) != getattr(tool, name))
            changes.append((at, {name: getattr(sent, name) for name in changed}))
    return msgspec.json.encode(changes)


def _with_extras(tool: Tool, model: str, provider: Provider) -> Tool:
    """A LangChain tool's `extras` are fields of Messages. Another protocol gets what it can use of them."""
    marks = dict(tool.marks or {})
    if not (extras := marks.pop("extras", None)):
        return tool
    if provider.api == "messages":
        return replace(tool, marks=marks | extras)
    if "direct" not in extras.get("allowed_callers", ["direct"]):
        raise UsageError(f"The tool {tool.name} has allowed_callers, which only the Messages protocol obeys.")
    if (
        "cache_control" in extras and closed_maker_at(provider, model) == "anthropic"
    ):  # Others cache by themselves.
        marks["cache_control"] = extras["cache_control"]
    if examples := extras.get("input_examples"):
        tool = replace(
            tool, description=f"{tool.description or ''}\n\nExample arguments: {to_json(examples)}"
        )
    return replace(tool, marks=marks or None)


def request_body(request: Request, provider: Provider) -> Json:
    """The JSON that a server gets for a fitted request."""
    protocol = PROTOCOLS[provider.api]
    options = {
        name: value
        for name, value in request.options.items()
        if name not in _NOT_IN_BODY and not is_omitted(value)
    }
    extra: Json = request.options.get("extra_body", {})
    if protocol.translates_extra_body:
        options, extra = options | extra, {}
    if isinstance(options.get("response_format"), type):
        raise UsageError("response_format takes a dict here. For a class, use with_structured_output.")
    if uncarried := protocol.uncarried_among(options):
        raise UsageError(
            f"The {protocol.api} protocol has no field for {uncarried[0]}. Leave it out, or set api=."
        )
    options = {name: value for name, value in options.items() if name not in protocol.uncarried}
    defaults = dict(provider.body_fields) if provider.api == "chat" else {}
    if not (request.tools and options.get("stream")):
        defaults.pop("tool_stream", None)
    if isinstance(thinking := options.get("thinking"), (bool, str)):
        del options["thinking"]
        for name, value in thinking_fields(provider, request.model, thinking).items():
            defaults[name] = {**defaults[name], **value} if thinking and name in defaults else value
        cap = token_cap(dict(options)) or provider.most_tokens
        if isinstance(cap, int) and "thinking" in defaults:
            defaults["thinking"] = with_budget_below(defaults["thinking"], cap)
    try:
        body = protocol.encode(replace(request, options=defaults | options), provider)
    except MISSHAPEN as error:
        raise UsageError(
            f"A setting or a message has the wrong shape for this protocol ({error!r})."
        ) from error
    return body | extra


def is_omitted(value: object) -> bool:
    """Whether this is `NOT_GIVEN` or `omit` of OpenAI's or Anthropic's SDK."""
    return type(value).__name__ in ("NotGiven", "Omit")


def _report_tools(tools: list[Tool], fitted: list[Tool], report: Report) -> None:
    for position, (tool, sent) in enumerate(zip(tools, fitted, strict=True)):
        if sent.name != tool.name:
            report(Repair("tool_name", position, f"{tool.name!r} is declared as {sent.name!r}"))
        if sent is not tool and sent.parameters != tool.parameters:
            report(Repair("tool_schema", position, f"the schema of {tool.name!r} is rewritten"))
