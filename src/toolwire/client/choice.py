"""`tool_choice`, also for servers and models that do not honour it."""

from dataclasses import replace
from typing import Any

from toolwire.conversation import Json, Request, ToolChoice, says
from toolwire.errors import UsageError
from toolwire.formats.prompts import demand_for_a_call, is_forced, offered_tools, tool_name
from toolwire.history.calls import invalidated
from toolwire.history.repair import joined
from toolwire.reply import Reply

_WORDS = {"auto": "auto", "none": "none", "any": "required", "required": "required"}


def normalize_choice(choice: Any, tools: list[Json]) -> ToolChoice:
    """The spelling of chat completions for any of LangChain's, or of another protocol's."""
    if choice is None or choice is False:
        return None
    if choice is True:
        return "required"
    name = (
        choice.get("function", choice).get("name") or choice.get("type")
        if isinstance(choice, dict)
        else choice
    )
    is_named = isinstance(choice, dict) and name != choice.get("type")
    if isinstance(name, str) and name in _WORDS and not is_named:
        return _WORDS[name]
    names = [tool_name(tool) for tool in tools if "function" in tool]
    if name not in names:
        raise UsageError(f"tool_choice {choice!r} is none of 'auto', 'none', 'any' or the tools {names}.")
    return {"type": "function", "function": {"name": name}}


def must_call(request: Request) -> bool:
    return bool(request.tools) and is_forced(request.tool_choice)


def narrowed(request: Request) -> Request:
    """The request with only the tools that its choice allows."""
    tools = [dict(tool) for tool in offered_tools(request.tools, request.tool_choice)]
    return replace(request, tools=tools, tool_choice=request.tool_choice if tools else None)


def invalidate_unchosen(reply: Reply, request: Request) -> None:
    """Make invalid the calls that the choice rules out: servers and models do not all obey it."""
    if request.tool_choice != "none" and not isinstance(request.tool_choice, dict):
        return
    allowed = [tool_name(tool) for tool in narrowed(request).tools]
    reason = f"only {allowed[0]} may be called now" if allowed else "no tool may be called now"
    reply.invalid_tool_calls += [
        invalidated(call, reason) for call in reply.tool_calls if call.name not in allowed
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
    demand = says("system", demand_for_a_call(request.tools))
    system = (
        request.messages[:1]
        if request.messages and request.messages[0].role in ("system", "developer")
        else []
    )
    return replace(
        request, messages=[joined([*system, demand]), *request.messages[len(system) :]], tool_choice=None
    )
