"""Ollama's context, and what Ollama and llama-server say of a model.

Each change of the context's size reloads the model, and the server's own default shows only once the model is
loaded. So the first request names no size. Later ones only ever ask for more, in doubling steps.
"""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from toolwire.client.faults import Fault, is_out_of_memory
from toolwire.core.conversation import Json, Request
from toolwire.core.deltas import Ending
from toolwire.core.finish import finish_meaning
from toolwire.core.history.tokens import estimate, fewest_tokens

Fetch = Callable[[str, Json | None], Any]
"""Takes a path and a body to post, if any. Returns JSON, `{}` for a 404, or None."""
_NUM_CTX = re.compile(r"^num_ctx\s+([1-9]\d*)", re.MULTILINE)
# vLLM and SGLang; OpenRouter and Together; Groq; Mistral.
_CONTEXT_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
_SMALLEST_DEFAULT = 4096
_SMALLEST_CONTEXT = 1800  # Of 2,048 tokens, less what a template adds.
_USUAL_REPLY = 2048
_LONGEST_RESERVE = 4096  # Coding agents send a cap of 32,000 tokens with every request.
_LONGEST_UNCAPPED_REPLY = 32768  # Beyond it, the model is taken to be in a loop.
_FRESH_SECONDS = 1.0
# Options in which a failed attempt passes bounds for the context's size to the next one. They are never sent.
_LEAST, _MOST = "least_context", "most_context"


@dataclass(frozen=True, slots=True)
class ServerFacts:
    """None, or an empty text, stands for "not reported".

    Attributes:
        template: The chat template, in Jinja or in Ollama's own language.
        takes_tools: Whether that template puts tools into the prompt.
        context: The most tokens that one request can have.
        fixed_context: The size that an Ollama model's Modelfile sets.
        is_remote: Ollama passes the model's requests on to its cloud, which ignores `num_ctx`.
    """

    template: str = ""
    takes_tools: bool | None = None
    context: int | None = None
    fixed_context: int | None = None
    takes_images: bool | None = None
    is_remote: bool = False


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
        bool(_at(shown, str, "remote_host")),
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


def check_read_whole(request: Request, ending: Ending) -> None:
    """Raises if the server has counted fewer tokens than the prompt must have."""
    read = (ending.usage or {}).get("input_tokens")
    text = "\n".join([message.text for message in request.messages])
    if not read or len(text) <= max(read, _SMALLEST_CONTEXT):
        return
    least = fewest_tokens(text)
    if least > max(read, _SMALLEST_CONTEXT):
        raise Fault(
            f"The server read only {read:,} tokens of a prompt of at least {least:,}, and dropped the rest. "
            "Raise OLLAMA_CONTEXT_LENGTH, let toolwire reach /api/chat, or shorten the history.",
            "overflow",
        )


class ModelContext:
    """What is known of the context of one model on one server. All requests to it share this.

    Attributes:
        default: The size that the server chose by itself, once that has been seen.
        loaded: The largest size that has loaded.
        longest_reply: Twice the longest reply that a context has cut off.
    """

    def __init__(self, model: str) -> None:
        self._model = model
        self._fresh_until = 0.0
        self.facts = ServerFacts()
        self.default = self.loaded = self.longest_reply = 0

    @property
    def is_in_the_cloud(self) -> bool:
        return self.facts.is_remote or self._model.endswith(("-cloud", ":cloud"))

    @property
    def is_stale(self) -> bool:
        return self.facts.fixed_context is None and time.monotonic() > self._fresh_until

    def refresh(self, fetch: Fetch) -> None:
        """Ask the server with which context size the model is loaded.

        Another client may have loaded it with a larger one, and asking for less would reload the model.
        """
        if not self.facts.context:
            self.facts = shown_facts(fetch, self._model)
        self.loaded = max(self.loaded, loaded_context(fetch, self._model) or 0)
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def read_default(self, fetch: Fetch) -> None:
        """To be called when the server has answered a request that named no size."""
        self.default = loaded_context(fetch, self._model) or 0
        self.loaded = max(self.loaded, self.default)


class Sizing:
    """The context of one attempt. A fault that another size will cure carries that size to the next attempt.

    Attributes:
        body: The request's body, with `num_ctx` if a size is asked for.
    """

    def __init__(self, context: ModelContext, request: Request, body: Json) -> None:
        self.context, self._request = context, request
        self._least: int = body.pop(_LEAST, 0)
        self._most: int = body.pop(_MOST, 0) or context.facts.context or 2**31
        self._prompt = estimate(request.messages, request.tools)
        self._cap = _positive(body["options"].get("num_predict"))
        self._fixed = _positive(body["options"].get("num_ctx")) or context.facts.fixed_context or 0
        self._asked = 0 if self._fixed or context.is_in_the_cloud else self._size_to_ask_for()
        self.body = {**body, "options": {**body["options"], "num_ctx": self._asked}} if self._asked else body

    @property
    def _size(self) -> int:
        """The size that the server uses for this attempt, or 0 if that is not known."""
        return self._fixed or self._asked or self.context.default

    @property
    def _wanted(self) -> int:
        reply = min(self._cap, _LONGEST_RESERVE) if self._cap else _USUAL_REPLY
        reply = max(reply, min(self.context.longest_reply, self._cap or _LONGEST_UNCAPPED_REPLY))
        return min(max(self._prompt + reply, self._least), self._most)

    def _size_to_ask_for(self) -> int:
        default, loaded = self.context.default, self.context.loaded
        if max(default, _SMALLEST_DEFAULT) < loaded <= self._most and self._wanted <= loaded:
            return loaded
        if self._wanted <= default or not (default or self._least):
            return 0
        size = default or _SMALLEST_DEFAULT
        while size < self._wanted:
            size *= 2
        return min(size, self._most)

    @property
    def will_show_default(self) -> bool:
        return not (self._size or self.context.is_in_the_cloud)

    def check_start(self) -> None:
        """As a streamed reply starts, raise if the context is too small for it, before any text is shown."""
        self.context.loaded = max(self.context.loaded, self._asked)
        if self._request.live and not (self._fixed or self._asked) and 0 < self._size < self._wanted:
            raise Fault(f"The context of {self._size:,} tokens is too small.", "overflow", cure={})

    def check_end(self, ending: Ending) -> None:
        """Raises if the context has cut the prompt or the reply."""
        if self._prompt > (self._size or _SMALLEST_DEFAULT) and not self.context.is_in_the_cloud:
            try:  # Before 0.12.6, Ollama ignores "truncate": false.
                check_read_whole(self._request, ending)
            except Fault as fault:
                raise self.after(fault) from None
        if finish_meaning(ending.finish_reason) != "length" or not (usage := ending.usage):
            return
        size, written = self._size or _SMALLEST_DEFAULT, usage["output_tokens"]
        # A reply that hits max_tokens also ends with "length", so only the counts show a full context.
        is_full = usage["total_tokens"] >= size - 1 and (self._size or usage["total_tokens"] <= size)
        if is_full and not (self._cap and written >= self._cap):
            message = f"The reply has filled the context of {size:,} tokens. Shorten the history."
            if written >= (self._cap or _LONGEST_UNCAPPED_REPLY):
                raise Fault(f"{message} Or set max_tokens.", "overflow")
            self.context.longest_reply = max(self.context.longest_reply, 2 * written)
            raise self._grown(Fault(message, "overflow"))

    def after(self, fault: Fault) -> Fault:
        """The server's fault, with its cure if another size is worth a try."""
        if self._asked and is_out_of_memory(fault):
            return self._shrunk(fault)
        # The estimate is never 8 times too low. Such a context holds the prompt, so growing it cannot help.
        is_hopeless = self.context.is_in_the_cloud or self._size > 8 * self._prompt
        return self._grown(fault) if fault.kind == "overflow" and not is_hopeless else fault

    def _grown(self, fault: Fault) -> Fault:
        size = self._size or _SMALLEST_DEFAULT
        if self._fixed:
            fault.args = (f"{fault} Or raise num_ctx, which is set to {self._fixed:,}.",)
        elif size < self._most:
            fault.args = (f"{fault} Or ask again, or set num_ctx in extra_body.",)
            fault.cure = {_LEAST: size + 1}
        return fault

    def _shrunk(self, fault: Fault) -> Fault:
        """The fault for a context that Ollama could not load, with a retry at half the size if that may do.

        Ollama shrinks a context by itself only if the request named no size.
        """
        context, half = self.context, self._asked // 2
        if context.loaded >= self._asked:  # It loaded once, and the memory has gone since.
            context.loaded = context.default
        message = f"{fault} It could not load a context of {self._asked:,} tokens. Shorten the history."
        smaller = Fault(f"{message} Or free memory, or set num_ctx in extra_body.", "overflow")
        half = max(half, context.default)
        if self._asked > half >= max(self._least, self._prompt // 2, _SMALLEST_DEFAULT):
            smaller.cure = {_MOST: half}
        return smaller


def _positive(value: Any) -> int:
    return value if isinstance(value, int) and value > 0 else 0
