"""What a parser reports while a reply arrives. Nothing here can be executed."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TextDelta:
    """More of the answer."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """More of the model's thinking."""

    text: str


@dataclass(frozen=True, slots=True)
class CallProgress:
    """More of a call's raw text. Provisional: the call may yet turn out cut off or invalid.

    Attributes:
        index: Which call of the reply this is, from 0.
        name: The tool's name so far; empty until it is known.
        text: The raw text that just arrived.
    """

    index: int
    name: str
    text: str


Event = TextDelta | ReasoningDelta | CallProgress
