"""A request for a few tokens, by which a client only checks that a model answers."""

from toolwire.conversation import InvalidToolCall, Message, Request
from toolwire.finish import finish_meaning

# Claude Code asks for 1, and Responses takes no fewer than this.
_MOST_TOKENS = 16


def accept_probe(reply: Message, request: Request) -> None:
    """Drop the start of a call that the cap has cut off. Asking again could not help."""
    cap = request.options.get("max_tokens")
    if isinstance(cap, int) and cap <= _MOST_TOKENS and finish_meaning(reply.finish_reason) == "length":
        reply.parts[:] = [part for part in reply.parts if not isinstance(part, InvalidToolCall)]
