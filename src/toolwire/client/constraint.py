"""A second try under a constraint: the server can then decode only a valid call to an allowed tool."""

from collections.abc import Mapping
from dataclasses import replace

from toolwire.client.answer_format import read_json, unfenced
from toolwire.core.arguments.reading import read_call
from toolwire.core.conversation import (
    InvalidToolCall,
    Json,
    Message,
    Part,
    Request,
    Text,
    Tool,
    ToolChoice,
    says,
    to_json,
)
from toolwire.core.history.repair import fresh_id
from toolwire.core.providers import UNKNOWN, Provider
from toolwire.core.providers.catalog import closed_maker_at
from toolwire.core.providers.description import ConstraintKind
from toolwire.core.providers.schemas import closed_schema, grammar_schema, is_all_required
from toolwire.core.rules.asking import SecondTry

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
    """The constraint that this request can have."""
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
    """`given` has each tool as it was before it was fitted to the provider."""
    is_forced = not second.may_answer and "required" in provider.tool_choices
    # llama-server ignores a named choice, so a server that may be one gets only the wanted tools.
    if is_forced and len(wanted) == 1 < len(request.tools) and not is_unknown(provider):
        request = replace(request, tool_choice=ToolChoice("required", wanted[0].name))
    elif is_forced:
        request = replace(request, tools=wanted, tool_choice=ToolChoice("required"))
    # On vLLM and SGLang a forced choice binds only the name, and `strict` binds the arguments.
    if kind == "strict":
        takes_any = provider.self_hosted and not closed_maker_at(provider, request.model)
        request = replace(
            request, tools=[_strict(tool, given[tool.name], takes_any) for tool in request.tools]
        )
    return request


def by_schema(request: Request, tools: list[Tool], second: SecondTry) -> Request:
    """The tools stay in the prompt as they were, and the reply is one of `tools`' calls, as JSON."""
    options = [_call_schema(tool) for tool in tools]
    if second.may_answer:
        options.append(_WORDS)
    described = {"name": "call", "schema": options[0] if len(options) == 1 else {"anyOf": options}}
    return replace(
        request,
        tool_choice=None,
        options={**request.options, "response_format": {"type": "json_schema", "json_schema": described}},
    )


def with_way_out(messages: list[Message]) -> list[Message]:
    """A call's shape needs no words, and a small model copies any into its arguments. An answer's does."""
    return [*messages, says("user", _CALL_OR_WORDS)]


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
    """A hosted provider refuses `strict` on a schema that has an optional key."""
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
