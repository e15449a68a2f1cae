"""What the end of a reply says of its calls: one that looks whole may be cut, and one may be missing."""

from toolwire.core.conversation import Json
from toolwire.core.finish import disowns_calls, was_truncated

NOT_SENT = "the server announced a call and sent none"

# A server that counts a stop token or a drafted one may pass the cap by a little. Far past it, it has none.
_OVERSHOOT = 8


def why_doubted(finish: str | None, *, is_last: bool, at_cap: bool) -> str:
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


def reaches_cap(usage: Json | None, cap: object) -> bool:
    """Some servers count the reasoning towards the cap, and some do not."""
    if not (usage and isinstance(cap, int)):
        return False
    written = usage.get("output_tokens") or 0
    reasoning = (usage.get("output_token_details") or {}).get("reasoning") or 0
    return any(0 <= count - cap <= _OVERSHOOT for count in (written, written - reasoning))
