"""What llama-server and Ollama say of a model on their own endpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolwire.conversation import Json


@dataclass(frozen=True, slots=True)
class ServerFacts:
    """None, or an empty text, stands for "not reported".

    Attributes:
        template: The chat template, in Jinja or in Ollama's own language.
        takes_tools: Whether that template puts tools into the prompt.
        context: The tokens that the server holds for one request.
        trained_context: The tokens that the model could hold.
    """

    template: str = ""
    takes_tools: bool | None = None
    context: int | None = None
    trained_context: int | None = None
    takes_images: bool | None = None


def read_facts(fetch: Callable[[str, Json | None], Any], model: str) -> ServerFacts:
    """`fetch` takes a path and a body to post, if any. It returns JSON, `{}` for a 404, or None."""
    props = fetch("/props", None)
    if _at(props, str, "chat_template") or _at(props, dict, "chat_template_caps"):
        for_tools = _at(props, str, "chat_template_tool_use")
        return ServerFacts(
            for_tools or _at(props, str, "chat_template") or "",
            True if for_tools else _at(props, bool, "chat_template_caps", "supports_tools"),
            _at(props, int, "default_generation_settings", "n_ctx"),
            takes_images=_at(props, bool, "modalities", "vision"),
        )
    if props != {}:  # Ollama answers 404 there.
        return ServerFacts()
    shown = fetch("/api/show", {"model": model})
    can, info = _at(shown, list, "capabilities"), _at(shown, dict, "model_info") or {}
    running = _at(fetch("/api/ps", None), list, "models") if info else None
    loaded = (each for each in running or () if _at(each, str, "name") in (model, f"{model}:latest"))
    return ServerFacts(
        _at(shown, str, "template") or "",
        None if can is None else "tools" in can,
        _at(next(loaded, None), int, "context_length"),
        _at(info, int, f"{info.get('general.architecture')}.context_length"),
        None if can is None else "vision" in can,
    )


def _at(value: Any, kind: type, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, kind) else None
