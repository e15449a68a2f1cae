"""Chunks as plain dicts, and the errors that they can carry."""

from collections.abc import Mapping
from typing import Any

from toolwire.errors import StreamError, UsageError

_REPEATING_EVENTS = ("content.", "refusal.", "tool_calls.function.", "logprobs.")


class ReportedError(StreamError):
    """An error that the server put into the stream.

    Attributes:
        body: The server's error object.
    """

    def __init__(self, body: Any) -> None:
        self.body = body
        super().__init__(body)

    def __str__(self) -> str:
        return f"The stream carried an error: {error_text(self.body)}"


def is_bare_error(chunk: Mapping[str, Any]) -> bool:
    """Whether a chunk without choices is itself the error, as vLLM, DashScope and gateways write one."""
    if "error" in (chunk.get("object"), chunk.get("type")):
        return True
    has_message = isinstance(chunk.get("message") or chunk.get("msg"), str)
    return has_message and chunk.get("code") not in (None, "", 0, "0", 200, "200")


def error_text(body: Any) -> str:
    """The message in an error body, on one line."""
    if isinstance(body, list) and len(body) == 1:  # Gemini
        return error_text(body[0])
    if isinstance(body, Mapping):
        for key in ("error", "message", "detail", "msg", "status_msg"):
            if body.get(key):
                return error_text(body[key])
    return " ".join(str(body).split())


def as_dict(chunk: Any) -> dict[str, Any]:
    """A chunk that is a mapping, a pydantic model or an object with attributes."""
    # The SDK's `.stream()` helper gives each chunk in an event, and repeats its parts in other events.
    kind = getattr(chunk, "type", None)
    if kind == "chunk":
        chunk = getattr(chunk, "chunk", chunk)
    elif isinstance(kind, str) and kind.startswith(_REPEATING_EVENTS):
        return {"type": kind}
    plain = _plain(chunk)
    if not isinstance(plain, dict):
        raise UsageError(
            f"A chunk must be a str, a dict or an SDK chunk object, not {type(chunk).__name__}. "
            "Decode bytes first."
        )
    return plain


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(exclude_none=True, warnings=False)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if hasattr(value, "__dict__") and not isinstance(value, str):
        return {key: _plain(item) for key, item in vars(value).items() if not key.startswith("_")}
    return value
