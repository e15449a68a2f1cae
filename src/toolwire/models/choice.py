"""`tool_choice`, also for servers and models that do not honour it."""

from dataclasses import replace
from typing import Any

from toolwire.errors import UsageError
from toolwire.formats.prompts import demand_for_a_call, is_forced, offered_tools, tool_name
from toolwire.models.source import Request, ToolChoice
from toolwire.wire.calls import InvalidToolCall, to_json
from toolwire.wire.content import join_contents
from toolwire.wire.reply import Reply

_WORDS = {"auto": "auto", "none": "none", "any": "required", "required": "required"}


def normalize_choice(choice: Any, tools: list[dict[str, Any]]) -> ToolChoice:
    """OpenAI's spelling of any of LangChain's."""
    if choice is None or choice is False:
        return None
    if choice is True:
        return "required"
    if isinstance(choice, str) and choice in _WORDS:
        return _WORDS[choice]
    name = choice.get("function", choice).get("name") if isinstance(choice, dict) else choice
    names = [tool_name(tool) for tool in tools]
    if name not in names:
        raise UsageError(f"tool_choice {choice!r} is none of 'auto', 'none', 'any' or the tools {names}.")
    return {"type": "function", "function": {"name": name}}


def must_call(request: Request) -> bool:
    return bool(request.tools) and is_forced(request.tool_choice)


def narrowed(request: Request) -> Request:
    """The request with only the tools that its choice allows."""
    tools = [dict(tool) for tool in offered_tools(request.tools, request.tool_choice)]
    return replace(request, tools=tools, tool_choice=request.tool_choice if tools else None)


def refuse_unchosen(reply: Reply, request: Request) -> None:
    """Make invalid the calls that the choice rules out: servers and models do not all obey it."""
    if request.tool_choice != "none" and not isinstance(request.tool_choice, dict):
        return
    allowed = [tool_name(tool) for tool in narrowed(request).tools]
    reason = f"only {allowed[0]} may be called now" if allowed else "no tool may be called now"
    reply.invalid_tool_calls += [
        InvalidToolCall(call.id, call.name, to_json(call.args), reason, call.provider_fields)
        for call in reply.tool_calls
        if call.name not in allowed
    ]
    reply.tool_calls = [call for call in reply.tool_calls if call.name in allowed]


def honoured_by(request: Request, tool_choices: tuple[str, ...]) -> Request:
    """The nearest request that a server with these `tool_choices` accepts."""
    choice = "named" if isinstance(request.tool_choice, dict) else request.tool_choice
    if choice in (None, "auto", *tool_choices):
        return request
    request = narrowed(request)
    if not must_call(request):
        return request
    if "required" in tool_choices:
        return replace(request, tool_choice="required")
    # In the system message it stays the same through a tool loop, so prompt caches keep hitting.
    messages = list(request.messages)
    if not messages or messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": ""})
    messages[0] = {
        **messages[0],
        "content": join_contents([messages[0]["content"], demand_for_a_call(request.tools)]),
    }
    return replace(request, messages=messages, tool_choice=None)
