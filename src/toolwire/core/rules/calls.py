"""Why a call that arrived whole may not run."""

from collections.abc import Mapping

from toolwire.core.arguments import Unreadable
from toolwire.core.arguments.reading import invalidated
from toolwire.core.arguments.validation import WrongArguments, checked_arguments
from toolwire.core.conversation import Call, InvalidToolCall, Message, Request, Tool, ToolCall
from toolwire.core.tools import bound_name, changed_tools, no_such_tool
from toolwire.formats import Format
from toolwire.formats.stray_markup import without_stray_markup

ONE_AT_A_TIME = "only one call may be made in a reply"

_NO_REQUEST = Request([])


def check_calls(
    reply: Message, tools: Mapping[str, Tool], format: Format | None, request: Request = _NO_REQUEST
) -> None:
    """Mend the reply's calls, and make those invalid that may not run.

    With no tools, a program may have described its own in the prompt, so any name passes.

    Args:
        tools: The bound functions, under each name that the model may use for them.
        format: The model's own format, whose markers a server's parser may have left in a call.
    """
    mode, chosen = request.tool_choice or ("auto", None)
    # Such as Anthropic's "bash", which the caller runs and whose schema only the server has.
    built_in = [(tool.fields or {}).get("name", tool.name) for tool in request.tools if not tool.is_function]
    takes_any = not (tools or request.tools or request.handling.needs_offered_tool)
    has_call = False
    for at, call in enumerate(reply.parts):
        if not isinstance(call, ToolCall | InvalidToolCall):
            continue
        tool = tools.get(name := bound_name(call.name, tools)) or _defined_later(name, request)
        if isinstance(call, ToolCall) and name != call.name:
            call.repairs += (f"read the name {call.name!r} as {name!r}",)
        call.name = tool.name if tool else call.name
        if isinstance(call, InvalidToolCall):
            if call.name and not (tool or takes_any or call.name in built_in):
                call.kind = "unknown_tool"
            continue
        if mode == "none":
            reply.parts[at] = invalidated(call, "no tool may be called now", "not_allowed")
        elif chosen not in (None, call.name):
            reply.parts[at] = invalidated(call, f"only {chosen} may be called now", "not_allowed")
        elif has_call and request.options.get("parallel_tool_calls") is False:
            reply.parts[at] = invalidated(call, ONE_AT_A_TIME, "not_allowed")
        elif tool:
            reply.parts[at] = fitted(call, tool, format)
        elif not (takes_any or call.name in built_in):
            reply.parts[at] = invalidated(call, no_such_tool(call.name, _names(tools)), "unknown_tool")
        has_call |= isinstance(reply.parts[at], ToolCall)


def fitted(call: ToolCall, tool: Tool, format: Format | None = None) -> Call:
    """The call with arguments that fit its tool, mended if need be, or else an invalid call."""
    repairs: list[str] = []
    try:
        args = without_stray_markup(call.args, tool.parameters, format, repairs) if format else call.args
        args, made = checked_arguments(tool, args)
    except WrongArguments as reason:
        return invalidated(
            call, str(reason), "missing_argument" if reason.lacks_argument else "wrong_argument"
        )
    except Unreadable as reason:
        return invalidated(call, str(reason))
    call.args = args
    call.repairs += (*repairs, *made)
    return call


def _defined_later(name: str, request: Request) -> Tool | None:
    return next((tool for tool in changed_tools(request) if tool.is_function and tool.name == name), None)


def _names(tools: Mapping[str, Tool]) -> list[str]:
    """Each tool's name as the model was given it, which comes first."""
    given: dict[str, str] = {}
    for name, tool in tools.items():
        given.setdefault(tool.name, name)
    return list(given.values())
