"""Holding a reply's calls to the tools' schemas, token by token, with llguidance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer

from toolwire.errors import UsageError
from toolwire.formats import Format, TextScanner, call_grammar


class _PlainTokens:
    """A vocabulary in which a special token is just its text, since that is how calls are read.

    One grammar then fits every tokenizer, whichever of a format's markers it has tokens for.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, end_tokens: set[int]) -> None:
        native = from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)))
        self.eos_token_id = min(end_tokens)
        self.special_token_ids = sorted(end_tokens)
        self.tokens = [native.decode_bytes([token]) for token in range(len(tokenizer))]
        self.tokens += [b""] * (size - len(self.tokens))
        self._tokenizer = tokenizer

    def __call__(self, text: str | bytes) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("Only text is tokenized.")  # This is how TokenizerWrapper asks.
        return list(self._tokenizer.encode(text, add_special_tokens=False))


class Vocabulary:
    """A tokenizer as llguidance needs it. It takes about a second to make."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: set[int]) -> None:
        plain = _PlainTokens(tokenizer, size, end_tokens)
        self.pieces = plain.tokens
        self.end_tokens = end_tokens
        self.tokenizer = LLTokenizer(TokenizerWrapper(plain), eos_token=sorted(end_tokens))
        self._by_byte = {
            piece[0]: token for token, piece in enumerate(plain.tokens) if len(piece) == 1 and token not in end_tokens
        }

    def spell(self, text: str) -> list[int]:
        """Tokens for exactly this text. A tokenizer's own may add a leading space."""
        return [self._by_byte[byte] for byte in text.encode()]


class Constraint:
    """Leaves the model free until a call opens, and from there to the block's end allows only valid calls.

    With `forced`, the reply has to be a block of calls, perhaps after thinking.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: Format,
        tools: Sequence[dict[str, Any]],
        prompt_tail: str,
        *,
        forced: bool,
    ) -> None:
        self._vocabulary = vocabulary
        self._new_scanner = lambda: TextScanner(format, tools, prompt_tail)
        self._scanner = self._new_scanner()
        self._text = ""
        self._block_start = -1
        self._block = self._compile(call_grammar(format, tools, forced=False))
        self._matcher: LLMatcher | None = None
        if forced:
            self._matcher = self._compile(call_grammar(format, tools, forced=True, prompt_tail=prompt_tail))

    def choose(self, scores: torch.Tensor, pick: Callable[[torch.Tensor], int]) -> int:
        """The next token: what `pick` takes from those that are allowed."""
        if self._matcher is None:
            token = pick(scores)
            if self._follow_freely(token):
                return token
        assert self._matcher is not None
        allowed = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)
        token = pick(scores.masked_fill(allowed[: len(scores)] == 0, -torch.inf))
        if not self._matcher.consume_token(token):
            raise _unusable(self._matcher)
        self._feed(token)
        if self._matcher.is_stopped():
            self._matcher = None
            self._block_start = len(self._text) - len(self._scanner.open_block())
        return token

    def _follow_freely(self, token: int) -> bool:
        """Take a token that was chosen freely, unless it opens a call and spoils it at once."""
        before = self._text
        self._feed(token)
        block = self._scanner.open_block()
        start = len(self._text) - len(block)
        if not block or start == self._block_start or token in self._vocabulary.end_tokens:
            return True
        self._block_start = start
        if matcher := self._matcher_after(block):
            self._matcher = None if matcher.is_stopped() else matcher
            return True
        if not (matcher := self._matcher_after(before[start:])):
            return True  # Spelt in a way that is read but not written. The scanner will judge it.
        self._matcher, self._text, self._scanner = matcher, before, self._new_scanner()
        self._scanner.feed(before)
        return False

    def _feed(self, token: int) -> None:
        if token not in self._vocabulary.end_tokens:
            # Markers are whole characters, but a tokenizer may spell one in several tokens.
            text = self._decode(token)
            self._text += text
            self._scanner.feed(text)

    def _matcher_after(self, text: str) -> LLMatcher | None:
        matcher = self._block.deep_copy()
        tokens = self._vocabulary.spell(text)
        return matcher if matcher.try_consume_tokens(tokens) == len(tokens) else None

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise _unusable(matcher)
        return matcher


def _unusable(matcher: LLMatcher) -> UsageError:
    cause = " ".join(matcher.get_error().split())[:300]
    return UsageError(
        f"The model cannot be held to the tools' schemas ({cause}). "
        "Simplify the schema, or pass constrain=False to ChatToolwire.local."
    )
