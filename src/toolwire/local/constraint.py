"""Constrained decoding with llguidance: only tokens that keep a call valid for its tool are allowed."""

import codecs
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.hf import from_tokenizer

from toolwire.core.conversation import Tool
from toolwire.core.errors import UsageError
from toolwire.formats import Format
from toolwire.formats.constraining import answer_grammar, call_grammar
from toolwire.formats.scanner import TextScanner


class _PlainTokens:
    """A vocabulary in which a special token is just its text, since that is how calls are read.

    One grammar then works for every tokenizer, whether or not it has special tokens for a format's markers.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, size: int, end_tokens: set[int]) -> None:
        native = from_tokenizer(tokenizer, n_vocab=max(size, len(tokenizer)))
        self.eos_token_id = min(end_tokens)
        self.special_token_ids = sorted(end_tokens)
        self.tokens = [native.decode_bytes([token]) for token in range(len(tokenizer))]
        self.tokens += [b""] * (size - len(self.tokens))
        self._native = native

    def __call__(self, text: bytes) -> list[int]:
        return self._native.tokenize_bytes(text, parse_special=True)


class Vocabulary:
    """A tokenizer as llguidance needs it. It takes about a second to make."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: set[int]) -> None:
        plain = _PlainTokens(tokenizer, size, end_tokens)
        self.pieces = plain.tokens
        self.end_tokens = end_tokens
        self.tokenizer = LLTokenizer(TokenizerWrapper(plain), eos_token=sorted(end_tokens))


class Constraint:
    """Leaves the model free until a call opens, and from there to the block's end allows only valid calls.

    Args:
        forced: The reply has to start with calls, perhaps after thinking.
        answer_schema: The reply has to be a JSON value that fits this, perhaps after thinking.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        format: Format,
        tools: Sequence[Tool],
        prompt_tail: str,
        *,
        forced: bool = False,
        answer_schema: Mapping[str, Any] | None = None,
    ) -> None:
        self._vocabulary = vocabulary
        schemas = {tool.name: tool.parameters or {} for tool in tools}
        self._new_scanner = partial(TextScanner, format, schemas, prompt_tail)
        self._scanner = self._new_scanner()
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""
        self._block_number = 0
        self._matcher: LLMatcher | None = None
        self._constrains_whole_reply = answer_schema is not None
        if answer_schema is not None:
            self._matcher = self._compile(answer_grammar(format, answer_schema, prompt_tail))
            return
        self._block_matcher = self._compile(call_grammar(format, tools, forced=False))
        if forced:
            self._matcher = self._compile(call_grammar(format, tools, forced=True, prompt_tail=prompt_tail))

    def choose(self, scores: torch.Tensor, pick: Callable[[torch.Tensor], int]) -> int:
        """The next token: what `pick` takes from those that are allowed."""
        matcher = self._matcher
        if matcher is None:
            token = pick(scores)
            if (matcher := self._feed_unconstrained(token)) is None:
                return token
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)
        token = pick(scores.masked_fill(allowed[: len(scores)] == 0, -torch.inf))
        if not matcher.consume_token(token):
            raise _unusable(matcher)
        self._feed(token)
        self._matcher = matcher
        if matcher.is_stopped() and not self._constrains_whole_reply:
            self._matcher = None
            self._block_number, _ = self._scanner.latest_block()
        return token

    def _feed_unconstrained(self, token: int) -> LLMatcher | None:
        """Feed a token that was picked without a constraint, and start constraining if it opens a block.

        One token can both open a block and break its grammar. That token is taken back, and the matcher with
        which to pick another is returned. In every other case the token stands, and None is returned.
        """
        before, undecoded = self._text, self._decoder.getstate()
        self._feed(token)
        number, block = self._scanner.latest_block()
        if number <= self._block_number:
            return None
        self._block_number = number
        start = self._text.rfind(block)
        if matcher := self._matcher_after(self._text[start:]):
            self._matcher = None if matcher.is_stopped() else matcher
            return None
        # If the text before the token does not match either, the block uses a spelling that the scanner reads
        # but the grammar lacks. It then stays unconstrained.
        if matcher := self._matcher_after(before[start:]):
            self._text, self._scanner = before, self._new_scanner()
            self._scanner.feed(before)
            self._decoder.setstate(undecoded)
        return matcher

    def _feed(self, token: int) -> None:
        if token not in self._vocabulary.end_tokens:
            text = self._decoder.decode(self._vocabulary.pieces[token])
            self._text += text
            self._scanner.feed(text)

    def _matcher_after(self, text: str) -> LLMatcher | None:
        """A matcher for a block that has consumed `text`; None if the grammar does not allow `text`."""
        matcher = self._block_matcher.deep_copy()
        tokens = self._vocabulary.tokenizer.tokenize_str(text)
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
