"""Holds the calls of other LangChain models to the same rules, as far as their messages allow.

LangChain completes partial JSON when it sums chunks, so `{"path": "/data` becomes a call that can run.
"""

from collections.abc import Collection, Iterable
from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.messages import ToolCall as CallDict
from langchain_core.tools import BaseTool

from toolwire.core.arguments.reading import invalidated, read_call
from toolwire.core.conversation import InvalidKind, InvalidToolCall, ToolCall, to_json
from toolwire.core.finish import (
    NOT_SENT,
    finish_meaning,
    finish_reason_in,
    reaches_cap,
    why_finish_spoils_call,
)
from toolwire.core.history.content import NOTES
from toolwire.core.history.repair import fresh_id
from toolwire.core.providers.catalog import closed_maker
from toolwire.core.rules.asking import ONE_AT_A_TIME, fitted
from toolwire.core.tools import no_such_tool, read_tools
from toolwire.formats.stray_markup import own_format
from toolwire.langchain.tools import bound_dict

CHECKED = "checked"
"""Set in a message's notes if toolwire read its calls itself, and found whole ones in a truncated reply."""
# These providers end each reply with a finish reason, so a message without one is from a broken stream.
GIVE_FINISH_REASONS = ("openai", "deepseek", "anthropic")
_RAW_KEYS = {"tool_use": "partial_json", "function_call": "arguments", "tool_call_chunk": "args"}
_WORDS = ("text", "thinking", "reasoning")


def invalidate_cut_calls(message: AIMessage, token_cap: object = None) -> list[str]:
    """Move truncated calls to `invalid_tool_calls`, in place, and return their ids."""
    if not message.tool_calls or CHECKED in message.additional_kwargs.get(NOTES, ()):
        return []
    finish_reason, raw_texts = finish_reason_in(message.response_metadata), _raw_texts(message)
    has_broken_off = (
        not finish_reason and message.response_metadata.get("model_provider") in GIVE_FINISH_REASONS
    )
    last, has_invalid = message.tool_calls[-1], bool(message.invalid_tool_calls)
    cut_ids = []
    # The API of a closed model always reports a reply that hit the cap, so its tokens need no counting.
    is_closed = closed_maker(str(message.response_metadata.get("model_name")))
    at_cap = not is_closed and reaches_cap(dict(message.usage_metadata or {}), token_cap)
    for call in list(message.tool_calls):
        raw = raw_texts.get(call["id"], "").strip()
        # Whether the server may have been writing this call when the reply ended. An earlier call is a
        # candidate if the last has no arguments yet. The last is none if an invalid call shows the cut.
        is_last = not (raw and has_invalid) if call is last else not (raw or last["args"])
        reason = why_finish_spoils_call(finish_reason, is_last=is_last, at_cap=at_cap)
        if raw and isinstance(read := read_call("", call["name"] or "_", raw), InvalidToolCall):
            reason = read.reason
        elif has_broken_off and is_last and not raw:
            reason = "the call may be cut off (the reply was stopped early: no finish reason)"
        if reason:
            cut_ids.append(call["id"] or "")
            invalidate(message, call, reason)
    return cut_ids


def check_message(
    message: AIMessage,
    tools: Iterable[Any],
    *,
    answered: Collection[str] = (),
    are_all: bool = False,
    parallel: object = None,
) -> bool:
    """Mend the calls of a model's own reply or make them invalid, in place. Says whether anything changed.

    Args:
        tools: In any form that `bind_tools` takes.
        answered: The ids of calls that need no check, such as those for structured output.
        are_all: No other tool was bound, so that any other name is wrong.
        parallel: The request's `parallel_tool_calls`.
    """
    by_name = {name_of(tool): tool for tool in tools}
    if not message.tool_calls:
        return bool(by_name) and _note_lost_call(message)
    changed, has_call = False, False
    metadata = message.response_metadata
    format = own_format(str(metadata.get("model_name") or metadata.get("model") or ""))
    for call in [call for call in message.tool_calls if call["id"] not in answered]:
        checked: Any = ToolCall("", call["name"], call["args"])
        if has_call and parallel is False:
            checked = invalidated(checked, ONE_AT_A_TIME, "not_allowed")
        elif call["name"] in by_name:
            checked = fitted(checked, read_tools([bound_dict(by_name[call["name"]])])[0], format)
        elif are_all and by_name:
            checked = invalidated(checked, no_such_tool(call["name"], by_name), "unknown_tool")
        if isinstance(checked, InvalidToolCall):
            invalidate(message, call, checked.reason, checked.kind)
        elif checked.repairs:
            call["args"] = checked.args
            repairs = message.response_metadata.setdefault("repairs", {})
            repairs[call["id"]] = [*repairs.get(call["id"], ()), *checked.repairs]
        changed |= isinstance(checked, InvalidToolCall) or bool(checked.repairs)
        has_call |= isinstance(checked, ToolCall)
    return changed


def name_of(tool: Any) -> str:
    if isinstance(tool, BaseTool):
        return tool.name
    written = bound_dict(tool)
    return str(written.get("function", written).get("name") or written.get("type"))


def _note_lost_call(message: AIMessage) -> bool:
    """Give an invalid call to a reply that has only words, though its finish reason announces a call."""
    blocks = message.content if isinstance(message.content, list) else ()
    has_other = any(isinstance(block, dict) and block.get("type") not in _WORDS for block in blocks)
    if has_other or message.invalid_tool_calls or "function_call" in message.additional_kwargs:
        return False
    if finish_meaning(finish_reason_in(message.response_metadata)) not in ("tool_call", "dropped_call"):
        return False
    invalidate(message, {"id": fresh_id(), "name": "unknown", "args": {}}, NOT_SENT)
    return True


def invalidate(message: AIMessage, call: CallDict, reason: str, kind: InvalidKind = "unreadable") -> None:
    if kind != "unreadable":
        notes = message.additional_kwargs.get(NOTES, {})
        message.additional_kwargs[NOTES] = {**notes, "kinds": {**notes.get("kinds", {}), call["id"]: kind}}
    message.tool_calls = [other for other in message.tool_calls if other is not call]
    # As valid JSON, because other models replay this text as it is, and servers refuse broken JSON.
    message.invalid_tool_calls.append(
        {
            "type": "invalid_tool_call",
            "id": call["id"],
            "name": call["name"],
            "args": to_json(call["args"]),
            "error": reason,
        }
    )


def _raw_texts(message: AIMessage) -> dict[str | None, str]:
    """Each call's argument text as it arrived, from wherever an integration keeps it."""
    found: list[tuple[Any, Any]] = [(c["id"], c["args"]) for c in getattr(message, "tool_call_chunks", ())]
    for entry in message.additional_kwargs.get("tool_calls") or ():
        if isinstance(entry, dict):
            found.append((entry.get("id"), (entry.get("function") or {}).get("arguments")))
    for block in message.content if isinstance(message.content, list) else ():
        if isinstance(block, dict) and (key := _RAW_KEYS.get(str(block.get("type")))):
            found.append((block.get("call_id") or block.get("id"), block.get(key)))
    return {call_id: text for call_id, text in found if call_id and isinstance(text, str)}
