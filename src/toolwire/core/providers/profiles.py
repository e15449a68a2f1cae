"""What a hosted model can do, from data packages. Nothing is fetched, and they load at first use."""

from contextlib import suppress
from functools import lru_cache

from toolwire.core.conversation import Json
from toolwire.core.providers.description import Provider

_INPUT_KINDS = {"image": "image", "audio": "audio", "video": "video", "pdf": "file"}


@lru_cache(maxsize=256)
def profile_of(provider: Provider, model: str) -> Json:
    """A hosted provider's model in the shape of LangChain's `ModelProfile`; empty if it is not known."""
    import models_dev

    listed_as = provider.profile_id or provider.name
    try:
        known = models_dev.get_model_by_id(listed_as, model)
    except KeyError:
        return _context_window(listed_as, model)
    profile = {
        "max_input_tokens": known.limit.input or known.limit.context or None,
        "max_output_tokens": known.limit.output or None,
        **{f"{kind}_inputs": kind in known.modalities.input for kind in ("text", *_INPUT_KINDS)},
        "reasoning_output": known.reasoning,
        "tool_calling": known.tool_call,
        # LangChain reads this as "send a JSON schema beside the tools". The data also sets it for models
        # that only have a JSON mode, such as DeepSeek's, or that refuse a schema beside tools (Groq's).
        "structured_output": bool(known.structured_output and provider.schema_beside_tools),
    }
    return {name: value for name, value in profile.items() if value is not None}


def rules_from(profile: Json) -> Json:
    """The `Provider` fields that a profile sets: the media that the model reads, and its most tokens."""
    takes = {kind: profile.get(f"{name}_inputs") for name, kind in _INPUT_KINDS.items()}
    rules: Json = {}
    if most := profile.get("max_output_tokens"):
        rules["most_tokens"] = most
    if False in takes.values():
        rules["media_kinds"] = tuple(kind for kind in takes if takes[kind] is not False)
    return rules


def _context_window(provider: str, model: str) -> Json:
    """The context size from genai-prices, which has fewer details but lists new models sooner."""
    from genai_prices import Usage, calc_price

    with suppress(LookupError, ValueError):
        if tokens := calc_price(Usage(), model, provider_id=provider).model.context_window:
            return {"max_input_tokens": tokens}
    return {}
