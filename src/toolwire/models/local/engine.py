"""A transformers model with its tokenizer, and the key-value cache of its last turn."""

import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from toolwire.errors import UsageError
from toolwire.models.faults import NotFoundFault
from toolwire.models.local.constraint import Vocabulary

_WIDE_FROM_TOKENS = 16


class Engine:
    def __init__(self, name: str) -> None:
        location = str(Path(name).expanduser()) if name.startswith("~") else name
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(location)
            if not self.tokenizer.chat_template:
                raise UsageError(f"{name!r} has no chat template. Use an instruction-tuned model.")
            self.model: Any = AutoModelForCausalLM.from_pretrained(location, dtype="auto")
        except UsageError:
            raise
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0][:200]
            raise NotFoundFault(
                f"Cannot load the model {name!r}: give a hub name such as "
                f"HuggingFaceTB/SmolLM2-1.7B-Instruct, or a folder, and check the network. ({cause})"
            ) from error
        if accelerator := torch.accelerator.current_accelerator(check_available=True):
            self.model.to(accelerator)
        else:
            _widen_for_prompts(self.model)
        ends = self.model.generation_config.eos_token_id
        self.end_tokens = {*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id} - {
            None
        }
        self.context_tokens: int | None = getattr(
            self.model.config.get_text_config(), "max_position_embeddings", None
        )
        self._lock = threading.Lock()
        self._kept: tuple[list[int], Any] | None = None

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.model.config.get_text_config().vocab_size, self.end_tokens)

    def take_cache(self, prompt: list[int]) -> tuple[Any, int]:
        """A cache of the caller's own, and how many of the prompt's tokens it holds."""
        with self._lock:
            kept, self._kept = self._kept, None
        if kept:
            tokens, cache = kept
            pairs = enumerate(zip(tokens, prompt[:-1], strict=False))
            shared = next((at for at, (old, new) in pairs if old != new), min(len(tokens), len(prompt) - 1))
            if shared == len(tokens):
                return cache, shared
            # Sliding and recurrent layers have forgotten what they would have to go back to.
            if shared and cache.is_croppable and not any(cache.is_sliding):
                cache.crop(shared - len(tokens))
                return cache, shared
        return DynamicCache(config=self.model.config), 0

    def keep_cache(self, tokens: list[int], cache: Any) -> None:
        self._kept = (tokens, cache)

    def logits(self, tokens: list[int], cache: Any) -> torch.Tensor:
        """The scores of the token after `tokens`, which the cache takes in."""
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self.model.device)
            output = self.model(input_ids=ids, cache=cache, use_cache=True, logits_to_keep=1)
        scores: torch.Tensor = output.logits[0, -1].float().cpu().clone()
        return scores


class _WideLinear(torch.nn.Module):
    """Multiplies a prompt in float32, which most CPUs do several times faster than 16-bit floats.

    The weights stay at 16 bits: half the memory, and as fast for one token at a time.
    """

    def __init__(self, linear: torch.nn.Linear) -> None:
        super().__init__()
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        if values.numel() < _WIDE_FROM_TOKENS * values.shape[-1]:
            return torch.nn.functional.linear(values, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.float()
        return torch.nn.functional.linear(values.float(), self.weight.float(), bias).to(values.dtype)


def _widen_for_prompts(model: torch.nn.Module) -> None:
    for name, module in list(model.named_modules()):
        if type(module) is torch.nn.Linear:
            model.set_submodule(name, _WideLinear(module))
