"""A model's text in, events and calls out."""

from collections.abc import Sequence

from toolwire.core.conversation import Message
from toolwire.core.errors import UsageError
from toolwire.core.events import Event
from toolwire.core.finish import ended_normally
from toolwire.core.limits import DEFAULT_LIMITS, Limits
from toolwire.formats.blocks import ScannedCall, Schemas
from toolwire.formats.catalog import THINK_ONLY
from toolwire.formats.channels import ChannelReader
from toolwire.formats.cursor import Cursor
from toolwire.formats.description import Format
from toolwire.formats.prose import Echoes
from toolwire.formats.reply import ReplyReader

# A large chunk is read in slices, so that a limit is noticed early and no pattern runs over much text.
_SLICE = 16_384


class TextScanner:
    """Splits a model's text into content, reasoning and calls, in time linear in its length.

    Args:
        schemas: The parameters of each tool, by its name. They give raw values their types.
        prompt_tail: The end of the prompt, which tells whether the text starts inside thinking.
        limits: Bounds on the calls.
        leaked: Whether the text is an endpoint's `content`, where calls are the exception. Only calls
            to bound tools are then valid, and text that is not call markup stays as it is.
        history: What the model was shown. A call that it only repeats from there stays text.
    """

    def __init__(
        self,
        format: Format,
        schemas: Schemas,
        prompt_tail: str = "",
        limits: Limits = DEFAULT_LIMITS,
        leaked: bool = False,
        history: Sequence[Message] = (),
    ) -> None:
        if format.is_guess and leaked and not schemas:
            format = THINK_ONLY
        self._cursor = Cursor()
        reader = ChannelReader if format.channels or format.is_guess else ReplyReader
        self._reader = reader(self._cursor, format, schemas, limits, leaked)
        self._reader.echoes = Echoes(history)
        self._reading = self._reader.read(prompt_tail)

    @property
    def calls(self) -> list[ScannedCall]:
        """The calls, valid or not, in order. Empty until `end`, since later text can withdraw a call."""
        return self._reader.calls if self._cursor.ended else []

    def feed(self, text: str) -> list[Event]:
        """Read the next chunk."""
        cursor = self._cursor
        wake = cursor.wake
        if wake is not None and text and not wake(text):
            cursor.base += len(text)
            return cursor.sink(text)
        if cursor.ended:
            raise UsageError("This text has ended. Make a new parser for each reply.")
        for start in range(0, len(text), _SLICE):
            self._resume(text[start : start + _SLICE])
        events, cursor.events = cursor.events, []
        return events

    def end(self, finish_reason: str | None = "stop") -> list[Event]:
        """Read what was held back. Any reason but a normal stop means that the text may be truncated."""
        cursor = self._cursor
        if not cursor.ended:
            cursor.ended, cursor.cut = True, not ended_normally(finish_reason)
            self._resume("")
        events, cursor.events = cursor.events, []
        return events

    def reasoning_came_separately(self) -> None:
        """Note that the server sends reasoning in a field of its own, so the text does not start in it."""
        self._reader.may_start_in_thinking = False

    def latest_block(self) -> tuple[int, str]:
        """A number for the latest block of calls, and its text so far; (0, "") if it is not surely one."""
        return self._reader.latest_block()

    def _resume(self, text: str) -> None:
        self._cursor.extend(text)
        next(self._reading, None)
        self._cursor.flush()
