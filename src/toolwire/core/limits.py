"""Bounds on what one reply may cost."""

from dataclasses import dataclass, fields

from toolwire.core.errors import LimitError, UsageError


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on one reply. Passing one raises `LimitError`.

    Attributes:
        event_bytes: One server-sent event, or a reply that comes as one JSON document.
        reply_chars: Text, reasoning, calls and opaque fields together.
        argument_chars: The raw arguments of one call.
        nesting: Objects and arrays inside each other in one call's arguments.
        calls: Calls in one reply.
    """

    event_bytes: int = 32_000_000
    reply_chars: int = 64_000_000
    argument_chars: int = 16_000_000
    nesting: int = 64
    calls: int = 1024

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, int) or value < 1:
                raise UsageError(f"Limits.{field.name} must be a positive integer, not {value!r}.")

    def passed(self, name: str) -> LimitError:
        """The error for a reply that passed the limit called `name`."""
        return LimitError(
            f"The reply passed the limit {name}={getattr(self, name):,}. "
            f"If that is expected, pass limits=toolwire.Limits({name}=...) with a higher value."
        )


DEFAULT_LIMITS = Limits()
