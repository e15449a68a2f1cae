"""A request as its provider takes it: tools, history, tool choice and settings."""

import warnings
from dataclasses import replace

from toolwire.client.choice import honoured_by
from toolwire.conversation import Json, Message, Request, Tool, says
from toolwire.deltas import TextFormat
from toolwire.errors import UsageError
from toolwire.formats.prompts import write_prompt
from toolwire.history.repair import Repair, Report, repair_history
from toolwire.protocols import PROTOCOLS
from toolwire.protocols.base import token_cap
from toolwire.protocols.events import MISSHAPEN
from toolwire.providers import Provider
from toolwire.providers.thinking import LEAST_BUDGET, thinking_fields
from toolwire.providers.tools import fit_tools

_NOT_IN_BODY = ("extra_headers", "extra_query", "timeout", "extra_body")


def fit_request(
    request: Request, provider: Provider, text_format: TextFormat, report: Report, *, writes_tools: bool
) -> tuple[Request, dict[str, Tool]]:
    """The request to send, and the functions under each name that the model may use for them.

    Args:
        writes_tools: The source puts the tools into the prompt itself.
    """
    prompted = text_format.format if not (text_format.leaked or writes_tools) else None
    tools = request.tools if prompted or writes_tools else fit_tools(request.tools, provider)
    _report_tools(request.tools, tools, report)
    names = {given.name: sent.name for given, sent in zip(request.tools, tools, strict=True)}
    # A model may also use the real name, which it can have from a system prompt.
    functions = (tool for tool in request.tools if tool.is_function)
    by_name = {name: tool for tool in functions for name in (names[tool.name], tool.name)}
    choice = request.tool_choice
    if choice and choice.name:
        choice = choice._replace(name=names[choice.name])
    messages = _ending_rightly(repair_history(request.messages, provider, report, names), provider, report)
    options = _renamed(request.options, provider, report) if provider.renamed_options else request.options
    sent = replace(request, messages=messages, tools=tools, tool_choice=choice, options=options)
    if prompted:
        return replace(sent, messages=write_prompt(prompted, sent), tools=[], tool_choice=None), by_name
    return (honoured_by(sent, provider.tool_choices) if choice and not writes_tools else sent), by_name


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
    for name in options.keys() & protocol.uncarried:
        warnings.warn(
            f"The {protocol.api} protocol has no field for {name}, so it is not sent.", stacklevel=1
        )
        del options[name]
    defaults = dict(provider.body_fields) if provider.api == "chat" else {}
    if not (request.tools and options.get("stream")):
        defaults.pop("tool_stream", None)
    if isinstance(thinking := options.get("thinking"), (bool, str)):
        del options["thinking"]
        for name, value in thinking_fields(provider, request.model, thinking).items():
            defaults[name] = {**defaults[name], **value} if thinking and name in defaults else value
        budget, cap = defaults.get("thinking", {}).get("budget_tokens", 0), token_cap(dict(options))
        if isinstance(cap, int) and budget >= cap:  # The budget counts towards the cap, and has a minimum.
            defaults["thinking"]["budget_tokens"] = max(LEAST_BUDGET, cap // 2)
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


def _ending_rightly(messages: list[Message], provider: Provider, report: Report) -> list[Message]:
    if provider.assistant_last or not messages or messages[-1].role != "assistant":
        return messages
    report(Repair("role_order", messages[-1].position, "put a user turn behind it, since it came last"))
    return [*messages, says("user", "Go on.")]


def _renamed(options: Json, provider: Provider, report: Report) -> Json:
    renamed = dict(options)
    for name, own_name in provider.renamed_options.items():
        if name in renamed and own_name:
            renamed[own_name] = renamed.pop(name)
        elif name in renamed:
            report(Repair("setting", 0, f"{name}={renamed.pop(name)!r} left out: the model refuses it"))
    return renamed
