"""Token counts, from the shapes that providers use to LangChain's."""

from collections.abc import Mapping
from typing import Any


def read_usage(usage: Mapping[str, Any]) -> dict[str, Any] | None:
    read = _count(usage, "prompt_tokens", "input_tokens")
    written = _count(usage, "completion_tokens", "output_tokens")
    if read is None and written is None:
        return None
    read, written = read or 0, written or 0
    reasoning = _count(usage, "completion_tokens_details.reasoning_tokens", "reasoning_tokens")
    # Gemini counts thinking only in the total.
    unlisted = (_count(usage, "total_tokens") or 0) - read - written
    if unlisted > 0:
        written, reasoning = written + unlisted, reasoning or unlisted
    counts: dict[str, Any] = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    cache = {
        "cache_read": _count(
            usage, "prompt_tokens_details.cached_tokens", "prompt_cache_hit_tokens", "cached_tokens"
        ),
        "cache_creation": _count(
            usage,
            "prompt_tokens_details.cache_write_tokens",
            "prompt_tokens_details.cache_creation_input_tokens",
        ),
    }
    if cached := {name: count for name, count in cache.items() if count is not None}:
        counts["input_token_details"] = cached
    if reasoning is not None:
        counts["output_token_details"] = {"reasoning": reasoning}
    return counts


def _count(usage: Mapping[str, Any], *paths: str) -> int | None:
    for path in paths:
        value: Any = usage
        for step in path.split("."):
            value = value.get(step) if isinstance(value, Mapping) else None
        if isinstance(value, int):
            return value
    return None
