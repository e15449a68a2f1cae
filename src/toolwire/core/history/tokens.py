"""How many tokens a text or a request has, where no tokenizer and no server says so."""

import re
import string
from collections.abc import Iterable
from typing import Any

import msgspec

from toolwire.core.conversation import Media, Message, Opaque, Text, Thinking, Tool, ToolCall

# Words take about four letters a token. Digits, capitals and punctuation can take one each.
_LIGHT = (string.ascii_lowercase + " ").encode()
_LIGHT_BYTES_A_TOKEN = 3.5
_DIGITS = string.digits.encode()
_MORE_A_DIGIT = 0.75  # Digits also split the letters and spaces beside them, as in a hash.
_ASCII = bytes(range(128))
_OTHER_BYTES_A_TOKEN = 2
_TOKENS_A_TURN = 8
_TOKENS_A_PICTURE = 1600
_FILE_CHARACTERS_A_TOKEN = 20
# Tokenizers split at least here: a word with the mark before it, three digits, a run of marks.
# Chinese and Japanese have no spaces, and seldom four characters in a token.
_PIECE = re.compile(r"[\u3040-\u9fff]{1,4}|[^\w\s]?[^\W\d\u3040-\u9fff]+|\d{1,3}|[^\w\s]+")
_MARGIN = 0.9
_encode = msgspec.json.Encoder(enc_hook=str).encode


def estimate(messages: list[Message], tools: Iterable[Tool] = ()) -> int:
    """Estimate a request's tokens. It errs high, because it is used to size contexts and trim histories."""
    texts: list[str] = []
    values: list[Any] = [(tool.name, tool.description, tool.parameters) for tool in tools]
    tokens = _TOKENS_A_TURN * (len(messages) + len(values))
    for message in messages:
        for part in message.parts:
            if type(part) is Text or type(part) is Thinking:
                texts.append(part.text)
            elif isinstance(part, ToolCall):
                values.append((part.name, part.args))
            elif isinstance(part, Opaque):
                values.append(part.value)
            elif isinstance(part, Media):
                is_text = part.url.startswith("data:text/") or (part.kind == "file" and not part.url)
                texts.append(part.url or str(part.written) if is_text else "")
                size = len(part.url) // _FILE_CHARACTERS_A_TOKEN if part.kind != "image" else 0
                tokens += max(size, _TOKENS_A_PICTURE)
    return tokens + _tokens_in("\n".join(texts).encode(errors="replace") + _encode(values))


def _tokens_in(written: bytes) -> int:
    dense = written.translate(None, _LIGHT)
    other = 0 if dense.isascii() else len(dense.translate(None, _ASCII))
    light = (len(written) - len(dense)) / _LIGHT_BYTES_A_TOKEN
    digits = len(dense) - len(dense.translate(None, _DIGITS))
    return round(light + len(dense) - other + other / _OTHER_BYTES_A_TOKEN + digits * _MORE_A_DIGIT)


def fewest_tokens(text: str) -> int:
    """A count that no tokenizer goes below. It shows that a server has not read all of a prompt."""
    return int(len(_PIECE.findall(text)) * _MARGIN)
