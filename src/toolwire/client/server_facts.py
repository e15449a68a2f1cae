"""What a server says of a model: in its list of models, or on endpoints of its own."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolwire.conversation import Json

Fetch = Callable[[str, Json | None], Any]
"""Takes a path and a body to post, if any. Returns JSON, `{}` for a 404, or None."""
_NUM_CTX = re.compile(r"^num_ctx\s+([1-9]\d*)", re.MULTILINE)
# vLLM and SGLang; OpenRouter and Together; Groq; Mistral.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")


@dataclass(frozen=True, slots=True)
class ServerFacts:
    """None, or an empty text, stands for "not reported".

    Attributes:
        template: The chat template, in Jinja or in Ollama's own language.
        takes_tools: Whether that template puts tools into the prompt.
        context: The most tokens that one request can have.
        fixed_context: The size that an Ollama model's Modelfile sets.
    """

    template: str = ""
    takes_tools: bool | None = None
    context: int | None = None
    fixed_context: int | None = None
    takes_images: bool | None = None


def read_facts(fetch: Fetch, model: str) -> ServerFacts:
    props = fetch("/props", None)
    if _at(props, str, "chat_template") or _at(props, dict, "chat_template_caps"):
        for_tools = _at(props, str, "chat_template_tool_use")
        return ServerFacts(
            for_tools or _at(props, str, "chat_template") or "",
            True if for_tools else _at(props, bool, "chat_template_caps", "supports_tools"),
            _at(props, int, "default_generation_settings", "n_ctx"),
            takes_images=_at(props, bool, "modalities", "vision"),
        )
    return shown_facts(fetch, model) if props == {} else ServerFacts()  # Ollama answers 404 there.


def shown_facts(fetch: Fetch, model: str) -> ServerFacts:
    """What Ollama says."""
    shown = fetch("/api/show", {"model": model})
    can, info = _at(shown, list, "capabilities"), _at(shown, dict, "model_info") or {}
    trained = _at(info, int, f"{info.get('general.architecture')}.context_length")
    fixed = _NUM_CTX.search(_at(shown, str, "parameters") or "")
    context = min(int(fixed[1]), trained or int(fixed[1])) if fixed else trained
    return ServerFacts(
        _at(shown, str, "template") or "",
        None if can is None else "tools" in can,
        context,
        context if fixed else None,
        None if can is None else "vision" in can,
    )


def listed_context(listing: Any, model: str) -> int | None:
    """The size of context in a server's answer at `/models`."""
    entries = listing if isinstance(listing, list) else _at(listing, list, "data") or ()
    entry = next((each for each in entries if _at(each, str, "id") == model), None)
    return next(filter(None, (_at(entry, int, field) for field in _CONTEXT_FIELDS)), None)


def loaded_context(fetch: Fetch, model: str) -> int | None:
    """The size with which Ollama holds the model now."""
    running = _at(fetch("/api/ps", None), list, "models") or ()
    loaded = (each for each in running if _at(each, str, "name") in (model, f"{model}:latest"))
    size: int | None = _at(next(loaded, None), int, "context_length")
    return size


def _at(value: Any, kind: type, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None
