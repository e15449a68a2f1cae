"""A reply's text and reasoning as they arrive, through a text format where there is one."""

from toolwire.events import Event, ReasoningDelta, TextDelta
from toolwire.formats.scanner import TextScanner
from toolwire.wire.calls import Call, ToolCall
from toolwire.wire.surrogates import HalfHolder, has_surrogate


class Texts:
    def __init__(self, scanner: TextScanner | None) -> None:
        self._scanner = scanner
        self._content_half = HalfHolder()
        self._reasoning_half = HalfHolder()
        self.content: list[str] = []
        self.reasoning: list[str] = []

    def add_content(self, text: str) -> list[Event]:
        if self._content_half.held or (not text.isascii() and has_surrogate(text)):
            text = self._content_half.mend(text)
        if not text:
            return []
        if self._scanner:
            return self._keep(self._scanner.feed(text))
        self.content.append(text)
        return [TextDelta(text)]

    def add_reasoning(self, text: str) -> list[Event]:
        if self._reasoning_half.held or (not text.isascii() and has_surrogate(text)):
            text = self._reasoning_half.mend(text)
        if not text:
            return []
        self.reasoning.append(text)
        return [ReasoningDelta(text)]

    def end(self, finish_reason: str | None) -> list[Event]:
        events = self.add_reasoning(self._reasoning_half.flush()) + self.add_content(
            self._content_half.flush()
        )
        return events + self._keep(self._scanner.end(finish_reason)) if self._scanner else events

    def give_back_calls(self, unless_among: list[Call]) -> list[Event]:
        """Beside structured calls, one that was written as text is only text, or else their echo."""
        made = [(call.name, call.args) for call in unless_among if isinstance(call, ToolCall)]
        written = self._scanner.calls if self._scanner else ()
        return self._keep(
            [TextDelta(f"\n{call.raw}") for call in written if (call.name, call.args) not in made]
        )

    def _keep(self, events: list[Event]) -> list[Event]:
        for event in events:
            if type(event) is TextDelta:
                self.content.append(event.text)
            elif type(event) is ReasoningDelta:
                self.reasoning.append(event.text)
        return events
