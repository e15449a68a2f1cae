"""`tool_choice`, also for servers and models that do not honour it."""

from dataclasses import replace

from toolwire.core.conversation import Request, ToolChoice
from toolwire.core.history.repair import with_instruction
from toolwire.formats.prompts import demand_for_a_call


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
