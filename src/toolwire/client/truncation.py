"""Finds out from a reply's usage that the server has dropped the start of the prompt."""

import re

from toolwire.client.faults import Fault
from toolwire.conversation import Request
from toolwire.deltas import Ending

# Tokenizers split at least here: a word with the mark before it, three digits, a run of marks.
# Chinese and Japanese have no spaces, and seldom four characters in a token.
_PIECE = re.compile(r"[\u3040-\u9fff]{1,4}|[^\w\s]?[^\W\d\u3040-\u9fff]+|\d{1,3}|[^\w\s]+")
_MARGIN = 0.9
_SMALLEST_CONTEXT = 2048


def check_read_whole(request: Request, ending: Ending) -> None:
    """Raises if the server has counted fewer tokens than the prompt must have."""
    read = (ending.usage or {}).get("input_tokens")
    text = "\n".join([message.text for message in request.messages])
    if not read or len(text) <= max(read, _SMALLEST_CONTEXT):
        return
    least = int(len(_PIECE.findall(text)) * _MARGIN)
    if read < least and least > _SMALLEST_CONTEXT * _MARGIN:
        raise Fault(
            f"The server read only {read:,} tokens of a prompt of at least {least:,}, and dropped the rest. "
            "Raise OLLAMA_CONTEXT_LENGTH, let toolwire reach /api/chat, or shorten the history.",
            "overflow",
        )
