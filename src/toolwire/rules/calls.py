"""Why a call that arrived whole may not run."""

from collections.abc import Collection, Mapping
from typing import Any

from toolwire.arguments import MISSING, Unreadable, bound_name, fit_arguments, no_such_tool
from toolwire.arguments.keywords import Budget
from toolwire.arguments.stray_markup import without_stray_markup
from toolwire.arguments.validation import Path, Verdict, path_text, validate
from toolwire.conversation import Call, InvalidToolCall, Json, Message, Request, Tool, ToolCall
from toolwire.history.calls import invalidated
from toolwire.tools import changed_tools

ONE_AT_A_TIME = "only one call may be made in a reply"

_NO_REQUEST = Request([])


def check_calls(reply: Message, tools: Mapping[str, Tool], request: Request = _NO_REQUEST) -> None:
    """Mend the reply's calls, and make those invalid that may not run.

    With no tools, a program may have described its own in the prompt, so any name passes. A gateway's
    client would have offered them.

    Args:
        tools: The bound functions, under each name that the model may use for them.
    """
    mode, chosen = request.tool_choice or ("auto", None)
    # Such as Anthropic's "bash", which the caller runs and whose schema only the server has.
    built_in = [(tool.fields or {}).get("name", tool.name) for tool in request.tools if not tool.is_function]
    takes_any = not (tools or request.tools or request.relayed)
    budget, has_call = Budget(), False
    for at, call in enumerate(reply.parts):
        if not isinstance(call, ToolCall | InvalidToolCall):
            continue
        tool = tools.get(name := bound_name(call.name, tools)) or _defined_later(name, request)
        if isinstance(call, ToolCall) and name != call.name:
            call.repairs += (f"read the name {call.name!r} as {name!r}",)
        call.name = tool.name if tool else call.name
        if isinstance(call, InvalidToolCall):
            continue
        if mode == "none":
            reply.parts[at] = invalidated(call, "no tool may be called now")
        elif chosen not in (None, call.name):
            reply.parts[at] = invalidated(call, f"only {chosen} may be called now")
        elif has_call and request.options.get("parallel_tool_calls") is False:
            reply.parts[at] = invalidated(call, ONE_AT_A_TIME)
        elif tool:
            reply.parts[at] = fitted(call, tool, budget)
        elif not (takes_any or call.name in built_in):
            reply.parts[at] = invalidated(call, no_such_tool(call.name, _names(tools)))
        has_call |= isinstance(reply.parts[at], ToolCall)


def fitted(call: ToolCall, tool: Tool, budget: Budget) -> Call:
    """The call with arguments that fit its tool, mended if need be, or else an invalid call."""
    repairs: list[str] = []
    try:
        args = without_stray_markup(call.args, tool.parameters, repairs)
        verdict = validate(args, tool.parameters or {}, budget)
        if verdict.misfits or verdict.is_loose:
            args = _mended(args, verdict, tool, budget, repairs)
    except Unreadable as reason:
        return invalidated(call, str(reason))
    call.args = args
    call.repairs += tuple(repairs)
    return call


def lacks_argument(call: InvalidToolCall) -> bool:
    """Whether the call left out a required argument, which the model may have no value for."""
    return MISSING in call.reason


def _mended(args: Json, first: Verdict, tool: Tool, budget: Budget, repairs: list[str]) -> Json:
    """Raises `Unreadable` if neither the mended arguments nor those that came will do."""
    # Mending walks the same schema, and has no budget of its own.
    mended, made = (args, []) if budget.is_spent else fit_arguments(tool.name, args, tool.parameters)
    verdict = validate(mended, tool.parameters, budget) if made else first
    if blanks := [misfit.path for misfit in verdict.misfits if misfit.kind == "blank"]:
        mended = _without(mended, blanks)
        made += [f"left out {path_text(path)}, which was empty" for path in blanks]
        verdict = validate(mended, tool.parameters, budget)
    # The tool's own word wins: it may take "userId", and not the "user_id" that its schema shows.
    is_taken = _accepts(tool, mended, verdict)
    if not is_taken and made and (_accepts(tool, args, first) or (verdict.misfits and not first.misfits)):
        return args
    if verdict.misfits and not is_taken:
        raise Unreadable(verdict.reason)
    repairs += made
    return mended


def _accepts(tool: Tool, args: Json, verdict: Verdict) -> bool:
    undeclared = {str(misfit.path[-1]) for misfit in verdict.misfits if misfit.kind == "undeclared"}
    return tool.accepts is not None and tool.accepts(args, undeclared)


def _without(value: Any, paths: Collection[Path]) -> Any:
    """A copy without the keys at these paths."""
    below: dict[Any, list[Path]] = {}
    for path in paths:
        below.setdefault(path[0], []).append(path[1:])
    copy = value.copy()
    for step, rests in below.items():
        if () in rests:
            del copy[step]
        else:
            copy[step] = _without(value[step], rests)
    return copy


def _defined_later(name: str, request: Request) -> Tool | None:
    return next((tool for tool in changed_tools(request) if tool.is_function and tool.name == name), None)


def _names(tools: Mapping[str, Tool]) -> list[str]:
    """Each tool's name as the model was given it, which comes first."""
    given: dict[str, str] = {}
    for name, tool in tools.items():
        given.setdefault(tool.name, name)
    return list(given.values())
