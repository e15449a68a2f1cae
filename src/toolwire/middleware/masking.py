"""Takes listed words out of every copy that a message holds of its text and its reasoning."""

from collections.abc import Callable
from typing import Any, TypeVar

from langchain_core.messages import BaseMessage

_MessageT = TypeVar("_MessageT", bound=BaseMessage)
Mask = Callable[[str], str]

# A pattern may match inside an id or a signature, and a changed argument would change what a tool does.
_VERBATIM = frozenset(
    {
        *("type", "id", "call_id", "tool_call_id", "tool_use_id", "name", "model_name", "origin"),
        *("signature", "thought_signature", "encrypted_content", "data", "base64"),
        *("args", "arguments", "input", "partial_json"),
    }
)
_REASONING_BLOCKS = ("thinking", "reasoning", "reasoning_content")
_REASONING_TEXTS = ("text", "thinking", "reasoning", "summary", "reasoning_content")


def masked_message(message: _MessageT, mask: Mask) -> _MessageT:
    """A copy with `mask` applied. Reasoning that was edited loses the provider's signed form of it."""
    content, kwargs = message.content, dict(message.additional_kwargs)
    if isinstance(content, list):
        content = _without_spoiled_reasoning(content, mask)
    if _is_changed([kwargs.get("reasoning_content"), kwargs.get("reasoning_details")], mask):
        if details := [own for own in kwargs.pop("reasoning_details", None) or () if not _text_in(own)]:
            kwargs["reasoning_details"] = details
        if layout := kwargs.get("toolwire", {}).get("layout"):
            kwargs["toolwire"] = kwargs["toolwire"] | {"layout": list(map(_unsigned, layout))}
    fields = {"content": content, "additional_kwargs": kwargs, "response_metadata": message.response_metadata}
    return message.model_copy(update=masked_value(fields, mask))


def masked_value(value: Any, mask: Mask) -> Any:
    """Log probabilities go: they spell a word in pieces, and name words that the model nearly wrote."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, BaseMessage):
        return masked_message(value, mask)
    if isinstance(value, list):
        return [masked_value(item, mask) for item in value]
    if isinstance(value, dict):
        return {
            key: item if key in _VERBATIM else masked_value(item, mask)
            for key, item in value.items()
            if key != "logprobs"
        }
    return value


def _without_spoiled_reasoning(blocks: list[Any], mask: Mask) -> list[Any]:
    """A server refuses a signed block that was edited, and a word split over two blocks cannot be masked."""
    thoughts = [own for own in blocks if isinstance(own, dict) and own.get("type") in _REASONING_BLOCKS]
    if not _is_changed(thoughts, mask):
        return blocks
    is_signed = any(own.keys() & {"signature", "encrypted_content", "extras"} for own in thoughts)
    if is_signed or _is_changed(masked_value(thoughts, mask), mask):
        return [own for own in blocks if own not in thoughts]
    return blocks


def _unsigned(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in entry.items() if (entry["type"], key) != ("thinking", "native")}


def _is_changed(reasoning: list[Any], mask: Mask) -> bool:
    return any(mask(text) != text for text in {_text_in(reasoning), *map(_text_in, reasoning)})


def _text_in(value: Any) -> str:
    if isinstance(value, dict):
        value = [value.get(key) for key in _REASONING_TEXTS]
    if isinstance(value, list):
        return "".join(map(_text_in, value))
    return value if isinstance(value, str) else ""
