"""The one table of finish reasons: what each server's word for the end of a reply means."""

from collections.abc import Mapping
from typing import Any

# Anthropic's word for a reply that breaks a strict schema. Its SDK says to run none of its calls.
_DISOWNED = "schema_enforcement_failed"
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
        *("malformed_tool_use", _DISOWNED),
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
    return finish_reason == _DISOWNED


def finish_reason_in(metadata: Mapping[str, Any]) -> str | None:
    """The finish reason in the `response_metadata` of any LangChain model's message."""
    found = (metadata.get(key) for key in (*_METADATA_KEYS, "normalized_finish_reason"))
    return next((reason for reason in found if reason and isinstance(reason, str)), None)
