"""What servers' finish reasons mean, in LangChain's words."""

_MEANINGS = {
    "stop": ("stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete", "completed"),
    "tool_call": ("tool_calls", "tool_call", "function_call", "tool_use"),
    "length": ("length", "max_tokens", "max_output_tokens", "model_length"),
    "content_filter": ("content_filter", "safety", "sensitive"),
    "refusal": ("refusal",),
    "context_exceeded": ("model_context_window_exceeded",),
    # In order: OpenRouter and Mistral, Zhipu, DeepSeek, vLLM and SGLang.
    "error": ("error", "network_error", "insufficient_system_resource", "abort"),
}
_BY_REASON = {reason: meaning for meaning, reasons in _MEANINGS.items() for reason in reasons}


def normalize_finish(finish_reason: str) -> str:
    """LangChain's `normalized_finish_reason` for a server's own word."""
    return _BY_REASON.get(finish_reason.lower(), "other")


def ended_normally(finish_reason: str | None) -> bool:
    """Whether the model itself ended the reply. Any other end may have cut it short."""
    return finish_reason is not None and normalize_finish(finish_reason) in ("stop", "tool_call")
