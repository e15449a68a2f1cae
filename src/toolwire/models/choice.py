"""`tool_choice`, also for servers and models that do not honour it."""

from dataclasses import replace
from typing import Any

from toolwire.errors import UsageError
from toolwire.models.source import Request, ToolChoice
from toolwire.wire.content import join_contents

_WORDS = {"auto": "auto", "none": "none", "any": "required", "required": "required"}


def normalize_choice(choice: Any, tools: list[dict[str, Any]]) -> ToolChoice:
    """OpenAI's spelling of any of LangChain's."""
    if choice is None or choice is False:
        return None
    if choice is True:
        return "required"
    if isinstance(choice, str) and choice in _WORDS:
        return _WORDS[choice]
    name = choice if isinstance(choice, str) else chosen_name(choice)
    names = [tool_name(tool) for tool in tools]
    if name not in names:
        raise UsageError(f"tool_choice {choice!r} is none of 'auto', 'none', 'any' or the tools {names}.")
    return {"type": "function", "function": {"name": name}}


def tool_name(tool: dict[str, Any]) -> str:
    return str(tool.get("function", {}).get("name") or tool.get("type"))


def chosen_name(choice: Any) -> str | None:
    return choice.get("function", choice).get("name") if isinstance(choice, dict) else None


def is_forced(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice not in (None, "auto", "none")


def demand(request: Request) -> str:
    names = ", ".join(map(tool_name, request.tools))
    target = f"the tool {names}" if len(request.tools) == 1 else f"one of the tools ({names})"
    return f"Your next reply must be a call of {target}, not plain text."


def narrowed(request: Request) -> Request:
    """The request with only the tools that its choice allows."""
    if request.tool_choice == "none":
        return replace(request, tools=[], tool_choice=None)
    if name := chosen_name(request.tool_choice):
        return replace(request, tools=[tool for tool in request.tools if tool_name(tool) == name])
    return request


def honoured_by(request: Request, tool_choices: tuple[str, ...]) -> Request:
    """The nearest request that a server with these `tool_choices` accepts."""
    choice = "named" if isinstance(request.tool_choice, dict) else request.tool_choice
    if choice in (None, "auto", *tool_choices):
        return request
    request = narrowed(request)
    if not is_forced(request):
        return request
    if "required" in tool_choices:
        return replace(request, tool_choice="required")
    # In the system message it stays the same through a tool loop, so prompt caches keep hitting.
    messages = list(request.messages)
    if not messages or messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": ""})
    messages[0] = {**messages[0], "content": join_contents([messages[0]["content"], demand(request)])}
    return replace(request, messages=messages, tool_choice=None)
