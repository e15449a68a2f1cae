"""One reply of the embedded model, token by token. Between any two, Ctrl+C or `close` stops it."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from tqdm.auto import tqdm

from toolwire.client.faults import advised
from toolwire.core.conversation import Request
from toolwire.local.constraint import Constraint
from toolwire.local.engine import LoadedModel

_DEFAULT_MAX_TOKENS = 1024
# A prompt is read in steps, so that its bar moves.
_PROMPT_STEP_TOKENS = 256


class Generation:
    def __init__(
        self, engine: LoadedModel, prompt: str, request: Request, constraint: Constraint | None
    ) -> None:
        self._constraint = constraint
        self._engine = engine
        self._options = request.options
        self._live = request.live
        self._prompt: list[int] = engine.tokenizer.encode(prompt, add_special_tokens=False)
        self._random = torch.Generator()
        self._random.manual_seed(self._options["seed"] if "seed" in self._options else self._random.seed())
        self._cached = self._written = 0
        self.finish_reason = "length"

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._written,
            "cached_tokens": self._cached,
        }

    def texts(self) -> Generator[str, None, None]:
        stops = self._options.get("stop") or []
        stops = [stops] if isinstance(stops, str) else stops
        held_chars = max(map(len, stops), default=1) - 1
        decoder = DecodeStream(skip_special_tokens=False)  # Many formats' markers are special tokens.
        pending = ""
        for token in self._tokens():
            pending += decoder.step(self._engine.tokenizer.backend_tokenizer, token) or ""
            if found := [pending.index(stop) for stop in stops if stop in pending]:
                pending, self.finish_reason = pending[: min(found)], "stop"
                break
            if (ready := len(pending) - held_chars) > 0:
                yield pending[:ready]
                pending = pending[ready:]
        yield pending

    def _tokens(self) -> Iterator[int]:
        engine, room = self._engine, self._room()
        cache, self._cached = engine.take_cache(self._prompt)
        seen = list(self._prompt)
        scores = self._read_prompt(cache)
        # With disable=None a bar shows only on a terminal. A live reply is its own progress.
        with tqdm(desc="Writing", unit=" tokens", leave=False, disable=self._live or None) as bar:
            while True:
                token = (
                    self._constraint.choose(scores, self._pick) if self._constraint else self._pick(scores)
                )
                self._written += 1
                bar.update()
                if token in engine.end_tokens:
                    self.finish_reason = "stop"
                    break
                try:
                    yield token
                except GeneratorExit:  # Between tokens the cache is whole, which it is not after Ctrl+C.
                    break
                if self._written >= room:
                    break
                scores = engine.logits([token], cache)
                seen.append(token)
        engine.keep_cache(seen, cache)

    def _room(self) -> int:
        wanted: int = self._options.get("max_tokens", _DEFAULT_MAX_TOKENS)
        context = self._engine.context_tokens
        if context and len(self._prompt) >= context:
            raise advised(
                "overflow", f"The prompt has {len(self._prompt):,} tokens and the model takes {context:,}"
            )
        return min(wanted, context - len(self._prompt)) if context else wanted

    def _read_prompt(self, cache: Any) -> torch.Tensor:
        unread = self._prompt[self._cached :]
        with tqdm(
            desc="Reading the prompt", total=len(unread), unit=" tokens", leave=False, disable=None
        ) as bar:
            for start in range(0, len(unread), _PROMPT_STEP_TOKENS):
                step = unread[start : start + _PROMPT_STEP_TOKENS]
                scores = self._engine.logits(step, cache)
                bar.update(len(step))
        return scores

    def _pick(self, scores: torch.Tensor) -> int:
        temperature = self._options.get("temperature", 0)
        if not temperature:
            return int(scores.argmax())
        chances, tokens = torch.softmax(scores / temperature, -1).sort(descending=True)
        chances[1:][chances.cumsum(-1)[:-1] >= self._options.get("top_p", 1)] = 0
        return int(tokens[torch.multinomial(chances, 1, generator=self._random)])
