"""What a source yields: the pieces of a streamed reply, in the same types for every protocol."""

from dataclasses import dataclass, field
from typing import Any

from toolwire.core.conversation import Json, Message, Origin
from toolwire.core.events import Event
from toolwire.formats import Format


@dataclass(slots=True)
class TextPiece:
    text: str


@dataclass(slots=True)
class ThinkingPiece:
    """More reasoning, and the field of chat completions that it came in."""

    text: str
    field: str = "reasoning_content"


@dataclass(slots=True)
class CallPiece:
    """More of a call. `index` and `id` are as the server gave them, and may be missing or repeated.

    Attributes:
        opens: The protocol says that a new call starts here, so nothing has to be guessed.
        fields: What else the provider put on the call.
    """

    index: Any
    arguments: str
    id: str = ""
    name: str = ""
    opens: bool = False
    fields: Json | None = None


@dataclass(slots=True)
class CallEnd:
    """The server has marked the call at `index` as finished.

    Attributes:
        arguments: All of them, in place of the pieces so far.
        problem: Why the call must not run, whatever its arguments look like.
    """

    index: Any
    arguments: str | None = None
    problem: str = ""


@dataclass(slots=True)
class FieldPiece:
    """More of a field of the message that toolwire keeps without reading it."""

    name: str
    value: Any


@dataclass(slots=True)
class KeptSize:
    """The decoder keeps `size` more characters until the end, such as a signature. They count as progress."""

    size: int


@dataclass(slots=True)
class NativePart:
    """A block or item as the server wrote it, for a listener that passes it on live.

    Attributes:
        is_whole: False as it starts, when only its id is known.
    """

    fields: Json
    is_whole: bool = True


@dataclass(slots=True)
class ModelName:
    """The name that the reply gives its model. It comes once, ahead of the text."""

    name: str


@dataclass(frozen=True, slots=True)
class TextFormat:
    """How the reply's text is to be read. A source that knows best yields one ahead of its pieces.

    Attributes:
        leaked: The server should have parsed the calls, so one in the text is the exception.
            Otherwise the tools are written into the prompt in this format.
    """

    format: Format | None
    prompt_tail: str = ""
    leaked: bool = False


@dataclass(slots=True)
class Ending:
    """The last delta, with what describes the whole reply.

    Attributes:
        layout: As described in `core/history/content.py`, but a call is named by its `index`.
        reasoning_field: Where the reasoning goes back, if that is not the field that it came in.
        has_completion: Some event was a reply's, and not only metadata.
        signals_finish: The source always gives a finish reason, so a reply without one was truncated.
    """

    finish_reason: str | None = None
    id: str = ""
    model: str = ""
    usage: Json | None = None
    metadata: Json = field(default_factory=dict)
    layout: list[Json] = field(default_factory=list)
    origin: Origin | None = None
    reasoning_field: str = ""
    has_completion: bool = True
    signals_finish: bool = False


Delta = (
    TextPiece
    | ThinkingPiece
    | CallPiece
    | CallEnd
    | FieldPiece
    | KeptSize
    | NativePart
    | ModelName
    | TextFormat
    | Ending
)


@dataclass(slots=True)
class EarlierTry:
    """A reply that is not the turn's last: it was unusable, or the server paused it."""

    reply: Message


TurnEvent = Event | NativePart | EarlierTry
"""What a turn yields."""
