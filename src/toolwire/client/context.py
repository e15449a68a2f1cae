"""The size of context to ask Ollama for: enough for a request and its reply, and seldom a new one.

Each change of size reloads the model, so sizes double and never shrink.
"""

import time

import msgspec

from toolwire.client.faults import Fault, advised
from toolwire.client.server_facts import Fetch, ServerFacts, loaded_context, shown_facts
from toolwire.conversation import Json
from toolwire.deltas import Ending
from toolwire.finish import finish_meaning

_USUAL_DEFAULT = 4096
# A guess that is too low costs one refused request, so it need not be safe.
_BYTES_PER_TOKEN = 3.5
_TOKENS_PER_IMAGE = 1000
_USUAL_REPLY = 2048
_LONGEST_UNCAPPED_REPLY = 32768  # Beyond it, the model is taken to be in a loop.
_FRESH_SECONDS = 1.0


class ContextSize:
    """For one model on one server."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._facts = ServerFacts()
        self._size = _USUAL_DEFAULT
        self._fresh_until = 0.0

    @property
    def is_stale(self) -> bool:
        return self._facts.fixed_context is None and time.monotonic() > self._fresh_until

    def refresh(self, fetch: Fetch) -> None:
        """Another client may have loaded the model with a larger size, and a smaller one would reload it."""
        if not self._facts.context:
            self._facts = shown_facts(fetch, self._model)
        self._size = max(self._size, loaded_context(fetch, self._model) or 0)
        self._fresh_until = time.monotonic() + _FRESH_SECONDS

    def fixed_in(self, body: Json) -> int | None:
        """The size that the user or the Modelfile has set."""
        given = body["options"].get("num_ctx")
        return given if isinstance(given, int) and given > 0 else self._facts.fixed_context

    def sized(self, body: Json) -> tuple[Json, bool]:
        """The body to send, and whether its prompt seems too long all the same."""
        tokens = _prompt_tokens(body)
        if fixed := self.fixed_in(body):
            return body, tokens > fixed
        self._grow_to(tokens + (_cap(body) or _USUAL_REPLY))
        if self._size == _USUAL_DEFAULT:  # The server's own default may be larger.
            return body, tokens > self._size
        return {**body, "options": {**body["options"], "num_ctx": self._size}}, tokens > self._size

    def after_overflow(self, body: Json, sent: Json, fault: Fault) -> Fault:
        """The fault for a prompt that did not fit. `body` is the request before it was sized."""
        most = _prompt_tokens(body) * _BYTES_PER_TOKEN * 2  # A token has a byte at least.
        return self._grown(body, sent, fault, may_grow=self._size < most)

    def check_reply(self, body: Json, sent: Json, ending: Ending) -> None:
        """Raises if the end of the context has cut the reply. Ollama calls that "length" too."""
        if finish_meaning(ending.finish_reason) != "length" or not (usage := ending.usage):
            return
        cap, written = _cap(body), usage["output_tokens"]
        size = self.fixed_in(sent) or min(self._size, self._facts.context or self._size)
        if usage["total_tokens"] >= size - 1 and not (cap and written >= cap):
            fault = advised("overflow", f"The reply has filled the context of {size:,} tokens")
            raise self._grown(body, sent, fault, may_grow=written < (cap or _LONGEST_UNCAPPED_REPLY))

    def _grown(self, body: Json, sent: Json, fault: Fault, *, may_grow: bool) -> Fault:
        if fixed := self.fixed_in(body):
            fault.args = (f"{fault} Or raise num_ctx, which is set to {fixed:,}.",)
        elif may_grow:
            used = sent["options"].get("num_ctx", _USUAL_DEFAULT)
            self._grow_to(used + 1)
            fault.is_cured, self._fresh_until = self._size > used, 0.0
        return fault

    def _grow_to(self, tokens: float) -> None:
        longest = self._facts.context or float("inf")
        while self._size < min(tokens, longest):
            self._size = int(min(self._size * 2, longest))


def _cap(body: Json) -> int | None:
    cap = body["options"].get("num_predict")
    return cap if isinstance(cap, int) and cap > 0 else None


def _prompt_tokens(body: Json) -> float:
    images = [image for turn in body["messages"] if "images" in turn for image in turn["images"]]
    size = len(msgspec.json.encode([body["messages"], body.get("tools")], enc_hook=str))
    return (size - sum(map(len, images))) / _BYTES_PER_TOKEN + len(images) * _TOKENS_PER_IMAGE
