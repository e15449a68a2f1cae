"""How a reply ended: what each server's finish reason means, and what that says of the reply's calls."""

from collections.abc import Mapping
from typing import Any

# Anthropic's word for a reply that breaks a strict schema. Its SDK says to run none of its calls.
_BREAKS_SCHEMA = "schema_enforcement_failed"
# All meanings but "dropped_call" are LangChain's `normalized_finish_reason`.
_REASONS = {
    "stop": ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed"),
    "tool_call": ("tool_calls", "tool_call", "function_call", "tool_use"),
    "length": ("length", "max_tokens", "max_output_tokens", "model_length", "incomplete"),
    "content_filter": (
        *("content_filter", "content_filtered", "guardrail_intervened", "sensitive"),
        *("safety", "image_safety", "recitation", "prohibited_content", "blocklist", "spii"),  # Gemini
    ),
    "refusal": ("refusal",),
    "context_exceeded": ("model_context_window_exceeded", "context_length_exceeded", "context_exceeded"),
    # In order: OpenRouter and Mistral, Zhipu, DeepSeek, vLLM and SGLang, Responses.
    "error": ("error", "network_error", "insufficient_system_resource", "abort", "failed"),
    # The server could not parse the model's call, and left it out. Gemini and Bedrock.
    "dropped_call": (
        *("function_call_filter", "malformed_function_call", "unexpected_tool_call", "too_many_tool_calls"),
        *("malformed_tool_use", _BREAKS_SCHEMA),
    ),
}
_MEANINGS = {reason: meaning for meaning, reasons in _REASONS.items() for reason in reasons}
# Where LangChain's integrations put it: OpenAI, Anthropic, Ollama, Bedrock, Responses.
_METADATA_KEYS = ("finish_reason", "stop_reason", "done_reason", "stopReason", "status")


def finish_meaning(finish_reason: str | None) -> str:
    """A key of the table, or "other". Details after a colon are ignored: "content_filter: RECITATION"."""
    return _MEANINGS.get((finish_reason or "").partition(":")[0].strip().lower(), "other")


def ended_normally(finish_reason: str | None) -> bool:
    """Whether the model itself ended the reply. Any other end may have truncated it."""
    return finish_meaning(finish_reason) in ("stop", "tool_call")


def was_truncated(finish_reason: str | None) -> bool:
    """Whether the reason is known to mean that something stopped the model early."""
    return finish_meaning(finish_reason) in (
        "length",
        "content_filter",
        "refusal",
        "context_exceeded",
        "error",
    )


def disowns_calls(finish_reason: str | None) -> bool:
    """Whether the server says that none of the reply's calls may run."""
    return finish_reason == _BREAKS_SCHEMA


def finish_reason_in(metadata: Mapping[str, Any]) -> str | None:
    """The finish reason in the `response_metadata` of any LangChain model's message."""
    found = (metadata.get(key) for key in (*_METADATA_KEYS, "normalized_finish_reason"))
    return next((reason for reason in found if reason and isinstance(reason, str)), None)


# What a finish reason says of the calls: valid JSON may still be truncated, or a call may be missing.

NOT_SENT = "the server announced a call and sent none"

# A server that counts a stop token or speculative tokens may exceed the cap by a few. A count far above the
# cap means that the server did not apply it.
_OVERSHOOT = 8


def why_finish_spoils_call(finish: str | None, *, is_last: bool, at_cap: bool) -> str:
    """Why a call that the server parsed must not run, though its JSON is whole; empty if it may.

    At the token cap, Ollama and vLLM close the JSON of the last call themselves (ollama#17564), and vLLM
    then reports "tool_calls" (vllm#58228).
    """
    if disowns_calls(finish):
        return f"the server says that the reply breaks its schema ({finish})"
    if is_last and (at_cap or was_truncated(finish)):
        cause = finish if was_truncated(finish) else "it used all of max_tokens"
        return f"the call may be cut off (the reply was stopped early: {cause})"
    return ""


def reaches_cap(usage: dict[str, Any] | None, cap: object) -> bool:
    """Whether the reply used up its cap on output tokens.

    Only some servers count reasoning towards the cap, so the count is tried with and without it.
    """
    if not (usage and isinstance(cap, int)):
        return False
    written = usage.get("output_tokens") or 0
    reasoning = (usage.get("output_token_details") or {}).get("reasoning") or 0
    return any(0 <= count - cap <= _OVERSHOOT for count in (written, written - reasoning))
