"""A request as its provider takes it: tools, history, tool choice and settings."""

from dataclasses import dataclass, replace

from toolwire.client.answer_format import in_json_mode, wanted_schema, without_format
from toolwire.client.choice import honoured_by
from toolwire.client.constraint import by_choice, by_schema, kind_for, with_way_out
from toolwire.client.model import Setup, Source
from toolwire.client.options import fit_options
from toolwire.core.conversation import Json, Request, Tool, to_json
from toolwire.core.errors import UsageError
from toolwire.core.history.repair import Repair, Report, repair_history, with_ends
from toolwire.core.protocols import PROTOCOLS
from toolwire.core.protocols.base import token_cap
from toolwire.core.protocols.events import MISSHAPEN
from toolwire.core.providers import Provider
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.providers.description import ConstraintKind
from toolwire.core.providers.thinking import thinking_fields, with_budget_below
from toolwire.core.providers.tools import fit_tools, legal_argument_names, message_with, tool_with
from toolwire.core.rules.asking import second_try
from toolwire.formats.prompts import write_prompt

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
        request = replace(request, messages=with_way_out(request.messages))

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
    tools = fit_tools(tools, provider) if is_declared else tools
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


def _with_extras(tool: Tool, model: str, provider: Provider) -> Tool:
    """A LangChain tool's `extras` are fields of Messages. Another protocol gets what it can use of them."""
    marks = dict(tool.marks or {})
    if not (extras := marks.pop("extras", None)):
        return tool
    if provider.api == "messages":
        return replace(tool, marks=marks | extras)
    if "direct" not in extras.get("allowed_callers", ["direct"]):
        raise UsageError(f"The tool {tool.name} has allowed_callers, which only the Messages protocol obeys.")
    if "cache_control" in extras and closed_maker_at(provider, model) == "anthropic":  # Others cache unasked.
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
