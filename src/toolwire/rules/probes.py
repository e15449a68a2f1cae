"""A request for a few tokens, by which a client only checks that a model answers."""

from toolwire.conversation import InvalidToolCall, Message, Request
from toolwire.finish import finish_meaning
from toolwire.rules.asking import MAY_BE_EMPTY

# Claude Code asks for 1, and Responses takes no fewer than this.
_MOST_TOKENS = 16


def accept_probe(reply: Message, request: Request) -> None:
    """Let the reply stand though the cap has left nothing of it. Asking again could not help."""
    cap = request.options.get("max_tokens")
    if isinstance(cap, int) and cap <= _MOST_TOKENS and finish_meaning(reply.finish_reason) == "length":
        reply.parts[:] = [part for part in reply.parts if not isinstance(part, InvalidToolCall)]
        reply.metadata[MAY_BE_EMPTY] = True
