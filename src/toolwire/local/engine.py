"""A transformers model with its tokenizer and its cache, and its reply token by token."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from tokenizers.decoders import DecodeStream
from tqdm.auto import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, DynamicLayer
from transformers.utils.logging import set_tqdm_hook

from toolwire.client.faults import Fault, advised
from toolwire.core.conversation import Request
from toolwire.core.errors import UsageError
from toolwire.local.constraint import Constraint, Vocabulary

_FLOAT32_FROM_TOKENS = 16
_LOADING = threading.Lock()


class LoadedModel:
    """A transformers model with its tokenizer, and the key-value cache of its last turn."""

    def __init__(self, name: str) -> None:
        self.tokenizer, self.model = _load(name)
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            self.model.to(accelerator)
        elif not _multiplies_natively(self.model.dtype):
            _use_float32_for_prompts(self.model)
        ends = self.model.generation_config.eos_token_id
        ends = ends if isinstance(ends, list) else [ends]
        self.end_tokens = {*ends, self.tokenizer.eos_token_id} - {None}
        self.context_tokens: int | None = getattr(
            self.model.config.get_text_config(), "max_position_embeddings", None
        )
        self._lock = threading.Lock()
        self._kept: tuple[list[int], Any] | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.model.config.get_text_config().vocab_size, self.end_tokens)

    def take_cache(self, prompt: list[int]) -> tuple[Any, int]:
        """A key-value cache for the caller's sole use, and how many of the prompt's tokens it holds.

        The last turn's cache is reused as far as its tokens match. The prompt's last token is always left
        out, since the model has to process one token to give scores.
        """
        with self._lock:
            kept, self._kept = self._kept, None
        if kept:
            tokens, cache = kept
            pairs = enumerate(zip(tokens, prompt[:-1], strict=False))
            shared = next(
                (index for index, (old, new) in pairs if old != new), min(len(tokens), len(prompt) - 1)
            )
            if shared == len(tokens):
                return cache, shared
            # Sliding-window and recurrent layers discard old state, so only a cache without them can be
            # cropped.
            if shared and all(type(layer) is DynamicLayer for layer in cache.layers):
                cache.crop(shared - len(tokens))
                return cache, shared
        return DynamicCache(config=self.model.config), 0

    def keep_cache(self, tokens: list[int], cache: Any) -> None:
        self._kept = (tokens, cache)

    def logits(self, tokens: list[int], cache: Any) -> torch.Tensor:
        """The scores for the token that follows `tokens`, which are added to the cache."""
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self.model.device)
            output = self.model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        scores: torch.Tensor = output.logits[0, -1].float().cpu().clone()
        return scores


def _load(name: str) -> tuple[Any, Any]:
    location = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        with _bars_only_on_a_terminal():
            tokenizer = AutoTokenizer.from_pretrained(location)
            if not tokenizer.chat_template:
                raise UsageError(f"{name!r} has no chat template. Use an instruction-tuned model.")
            return tokenizer, AutoModelForCausalLM.from_pretrained(location, dtype="auto")
    except UsageError:
        raise
    except Exception as error:  # The hub, the tokenizer and each kind of weights have errors of their own.
        cause = str(error).strip().partition("\n")[0][:200]
        raise Fault(
            f"Cannot load the model {name!r}: give a hub name such as "
            f"ibm-granite/granite-4.0-350m, or a folder, and check the network. ({cause})",
            "not_found",
        ) from error


@contextmanager
def _bars_only_on_a_terminal() -> Iterator[None]:
    def make_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        kwargs = {"disable": None, "leave": False, **kwargs}
        return previous(factory, args, kwargs) if previous else factory(*args, **kwargs)

    # The hook is global, so concurrent loads take turns. Otherwise one would restore the other's hook.
    with _LOADING:
        previous = set_tqdm_hook(make_bar)
        try:
            yield
        finally:
            set_tqdm_hook(previous)


def _multiplies_natively(dtype: torch.dtype) -> bool:
    """Whether this CPU can multiply in `dtype` without emulating it."""
    features = torch.cpu.get_capabilities()
    has_bfloat16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16)


class _Float32Linear(torch.nn.Module):
    """A linear layer that processes prompts in float32.

    That is several times faster on a CPU that has to emulate 16-bit floats. The weights are stored at 16
    bits, which takes half the memory and is as fast for one token at a time.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if values.numel() < _FLOAT32_FROM_TOKENS * values.shape[-1]:
            return torch.nn.functional.linear(values, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(values.float(), self.weight.float(), bias).to(values.dtype)


def _use_float32_for_prompts(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            model.set_submodule(name, _Float32Linear(module))


# Generating a reply.

_DEFAULT_MAX_TOKENS = 1024
# A prompt is processed in steps, so that its progress bar moves.
_PROMPT_STEP_TOKENS = 256


class Generation:
    """One reply of the embedded model. Ctrl+C or closing `texts` stops it between any two tokens."""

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
        self._cached = self._generated = 0
        self.finish_reason = "length"

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._generated,
            "cached_tokens": self._cached,
        }

    def texts(self) -> Generator[str, None, None]:
        """The reply's text in pieces. Enough is held back that no part of a stop sequence is yielded."""
        stops = self._options.get("stop") or []
        stops = [stops] if isinstance(stops, str) else stops
        held_chars = max(map(len, stops), default=1) - 1
        decoder = DecodeStream(skip_special_tokens=False)  # Many formats' markers are special tokens.
        pending = ""
        for token in self._tokens():
            pending += decoder.step(self._engine.tokenizer.backend_tokenizer, token) or ""
            if found := [pending.index(stop) for stop in stops if stop in pending]:
                pending = pending[: min(found)]
                self.finish_reason = "stop"
                break
            if (ready := len(pending) - held_chars) > 0:
                yield pending[:ready]
                pending = pending[ready:]
        yield pending

    def _tokens(self) -> Iterator[int]:
        engine, token_limit = self._engine, self._token_limit()
        cache, self._cached = engine.take_cache(self._prompt)
        seen = list(self._prompt)
        scores = self._read_prompt(cache)
        # With disable=None, a bar shows only on a terminal. A reply that is shown live needs none.
        with tqdm(desc="Writing", unit=" tokens", leave=False, disable=self._live or None) as bar:
            while True:
                token = (
                    self._constraint.choose(scores, self._pick) if self._constraint else self._pick(scores)
                )
                self._generated += 1
                bar.update()
                if token in engine.end_tokens:
                    self.finish_reason = "stop"
                    break
                try:
                    yield token
                except GeneratorExit:  # Unlike after Ctrl+C, the cache is consistent and can be kept.
                    break
                if self._generated >= token_limit:
                    break
                scores = engine.logits([token], cache)
                seen.append(token)
        engine.keep_cache(seen, cache)

    def _token_limit(self) -> int:
        max_tokens: int = self._options.get("max_tokens", _DEFAULT_MAX_TOKENS)
        context = self._engine.context_tokens
        if context and len(self._prompt) >= context:
            raise advised(
                "overflow", f"The prompt has {len(self._prompt):,} tokens and the model takes {context:,}"
            )
        return min(max_tokens, context - len(self._prompt)) if context else max_tokens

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
        probabilities, tokens = torch.softmax(scores / temperature, -1).sort(descending=True)
        # top_p: drop each token whose predecessors already add up to that probability.
        probabilities[1:][probabilities.cumsum(-1)[:-1] >= self._options.get("top_p", 1)] = 0
        return int(tokens[torch.multinomial(probabilities, 1, generator=self._random)])
