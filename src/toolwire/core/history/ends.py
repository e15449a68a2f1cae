"""The turns that a provider needs at the start and at the end of a history."""

from toolwire.core.conversation import Message, Opaque, says
from toolwire.core.history.repair import Repair, Report
from toolwire.core.providers.description import Provider

_GO_ON = "Go on."


def with_ends(messages: list[Message], provider: Provider, report: Report) -> list[Message]:
    if provider.user_rule != "optional":
        roles = [message.role for message in messages]
        start = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        if "user" not in (roles[start : start + 1] if provider.user_rule == "first" else roles):
            report(Repair("role_order", 0, "put a user turn at the start, since the model needs one"))
            messages = [*messages[:start], says("user", _GO_ON), *messages[start:]]
    if (
        provider.assistant_last
        or not messages
        or messages[-1].role != "assistant"
        or _is_paused(messages[-1])
    ):
        return messages
    report(Repair("role_order", messages[-1].position, "put a user turn behind it, since it came last"))
    return [*messages, says("user", _GO_ON)]


def _is_paused(reply: Message) -> bool:
    """A server wants its paused turn back as it is. One from a gateway's client has no finish reason."""
    return reply.finish_reason == "pause_turn" or bool(reply.parts and isinstance(reply.parts[-1], Opaque))
