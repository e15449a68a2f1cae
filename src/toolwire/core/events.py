"""What a parser reports while a reply arrives. Nothing here can be executed."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of the model's thinking."""

    text: str


class _Joined:
    """A text field that also takes `(pieces, count)`, and joins them only when it is read.

    Joining a long call's pieces for each of its events would take quadratic time.
    """

    def __get__(self, event: Any, owner: Any = None) -> Any:
        held = "" if event is None else vars(event)["arguments"]
        return held if isinstance(held, str) else "".join(held[0][: held[1]])

    def __set__(self, event: Any, value: Any) -> None:
        vars(event)["arguments"] = value


@dataclass(frozen=True, init=False)
class CallProgress:
    """More of a call's raw text, for display only: the call may yet turn out truncated or invalid.

    Attributes:
        index: Which call of the reply this is, from 0.
        name: The tool's name so far; empty until it is known.
        text: The raw text that just arrived.
        id: The id that the call has in the finished message.
        attempt: Which of the model's replies to this request the call is in, from 1.
        arguments: All the raw text so far.
        error: Set on a last event with no new text: why the call will not run.
    """

    index: int
    name: str
    text: str
    id: str = ""
    attempt: int = 1
    arguments: str = ""
    error: str = ""

    def __init__(
        self,
        index: int,
        name: str,
        text: str,
        id: str = "",
        attempt: int = 1,
        arguments: str = "",
        error: str = "",
    ) -> None:
        # One is made for each delta, and a frozen dataclass's own `__init__` is three times as slow.
        fields = self.__dict__
        fields["index"], fields["name"], fields["text"], fields["id"] = index, name, text, id
        fields["attempt"], fields["arguments"], fields["error"] = attempt, arguments, error


CallProgress.arguments = _Joined()  # type: ignore[assignment]

Event = TextDelta | ReasoningDelta | CallProgress
