"""Why a call that arrived whole may not run."""

from collections.abc import Mapping

from toolwire.arguments import Unreadable, fit_call
from toolwire.conversation import Call, InvalidToolCall, Message, Tool, ToolCall, ToolChoice
from toolwire.history.calls import invalidated


def check_calls(reply: Message, tools: Mapping[str, Tool], choice: ToolChoice | None = None) -> None:
    """Mend the reply's calls, and make those invalid that may not run.

    Args:
        tools: The bound functions, under each name that the model may use for them.
    """
    for at, part in enumerate(reply.parts):
        if isinstance(part, ToolCall | InvalidToolCall):
            reply.parts[at] = _checked(part, tools, choice)


def _checked(call: Call, tools: Mapping[str, Tool], choice: ToolChoice | None) -> Call:
    if isinstance(call, ToolCall):
        schemas = {name: tool.parameters or {} for name, tool in tools.items()}
        try:
            call.name, call.args, repairs = fit_call(call.name, call.args, schemas)
            call.repairs += tuple(repairs)
        except Unreadable as reason:
            call = invalidated(call, str(reason))
    if call.name in tools:
        call.name = tools[call.name].name
    if isinstance(call, ToolCall) and choice and choice.mode == "none":
        return invalidated(call, "no tool may be called now")
    if isinstance(call, ToolCall) and choice and choice.name not in (None, call.name):
        return invalidated(call, f"only {choice.name} may be called now")
    return call
