"""Invalidates the truncated calls of other LangChain models, wherever their message shows the truncation.

LangChain completes partial JSON when it sums chunks, so `{"path": "/data` becomes a call that can run.
"""

from typing import Any

from langchain_core.messages import AIMessage

from toolwire.conversation import InvalidToolCall, to_json
from toolwire.finish import finish_reason_in, was_truncated
from toolwire.history.calls import read_call
from toolwire.history.layout import NOTES

CHECKED = "checked"
"""Set in a message's notes if toolwire read its calls itself, and found whole ones in a truncated reply."""
# Their protocols end each reply with a finish reason, so a message without one is from a broken stream.
_GIVE_REASONS = ("openai", "deepseek", "anthropic")
_RAW_KEYS = {"tool_use": "partial_json", "function_call": "arguments", "tool_call_chunk": "args"}


def invalidate_cut_calls(message: AIMessage) -> list[str]:
    """Move truncated calls to `invalid_tool_calls`, in place, and return their ids."""
    if not message.tool_calls or CHECKED in message.additional_kwargs.get(NOTES, ()):
        return []
    finish_reason, raw_texts = finish_reason_in(message.response_metadata), _raw_texts(message)
    has_broken_off = not finish_reason and message.response_metadata.get("model_provider") in _GIVE_REASONS
    is_truncated, whole, invalidated = has_broken_off or was_truncated(finish_reason), [], []
    last = message.tool_calls[-1]
    for call in message.tool_calls:
        reason = ""
        if (raw := raw_texts.get(call["id"], "")).strip():
            read = read_call("", call["name"] or "_", raw)
            reason = read.reason if isinstance(read, InvalidToolCall) else ""
        # If the last call has no arguments yet, the server may have been writing an earlier one.
        elif is_truncated and (call is last or not last["args"]):
            cause = finish_reason or "no finish reason"
            reason = f"the call may be cut off (the reply was stopped early: {cause})"
        if not reason:
            whole.append(call)
            continue
        invalidated.append(call["id"] or "")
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
    message.tool_calls = whole
    return invalidated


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
