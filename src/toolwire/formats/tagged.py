"""The tagged grammar: raw values between tags, typed by the tool's schema.

A raw value has no escapes, so a closing tag counts only where the next piece of markup follows it.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from toolwire.arguments import Unreadable
from toolwire.formats.cursor import SPACE, Reading
from toolwire.formats.description import Block, Call
from toolwire.formats.markers import Hit, Marker, Markers, lead
from toolwire.formats.raw_values import type_value
from toolwire.formats.stray_tags import StrayTags
from toolwire.formats.tape import Tape

_NO_VALUE_CLOSER = "added a value's missing closing tag"
_NO_CALL_CLOSER = "added the call's missing closing tag"


class _Seen(Enum):
    """What can be seen inside a value."""

    END_OF_VALUE = auto()
    END_OF_CALL = auto()
    ARGUMENT = auto()
    CALL = auto()
    # The end of the call with one closing tag missing, and the same with the next call right behind it.
    LOOSE_END = auto()
    LOOSE_END_THEN_CALL = auto()


class Tags:
    """The compiled markers of one tagged spelling."""

    def __init__(self, call: Call, block: Block) -> None:
        opener, _, closer = call.argument.partition("{value}")
        tail, close = call.tail.strip(), block.close.strip()
        next_call = (call.head if lead(call.head) else block.open + call.head) + opener
        self.call = call
        self.on_own_lines = opener.endswith("\n")
        self.closer = closer.strip()
        self.strays = StrayTags(opener, self.closer)
        self.argument = Markers(Marker(opener))
        self.tail = Markers(Marker(tail) if tail else Marker("", then=close))
        self.close = Markers(Marker(close)) if close else Markers()
        # Without markup of the block's own, anything may follow the call.
        enclosed = tail and close and block.open
        self.sequels = Markers(*map(Marker, (close, block.open, lead(call.head)))) if enclosed else None
        self.seen = {
            Marker(closer, then=opener): _Seen.END_OF_VALUE,
            Marker(closer + tail, then="" if tail else close): _Seen.END_OF_CALL,
            Marker("", then=next_call): _Seen.CALL,
            Marker(opener): _Seen.ARGUMENT,
        }
        between = "" if block.holds != "one" else f"{close} {block.open if lead(call.head) else ''}"
        self.seen[Marker(tail, then=f"{between} {next_call}")] = _Seen.LOOSE_END_THEN_CALL
        self.seen[Marker(tail, then=close)] = _Seen.LOOSE_END
        if tail and close:
            self.seen[Marker(closer, then=close)] = _Seen.LOOSE_END
        self.in_value = Markers(*self.seen)


@dataclass
class TaggedReader:
    """Reads the arguments of one call, up to and with its tail."""

    tape: Tape
    tags: Tags
    schema: dict[str, Any]
    repairs: list[str] = field(default_factory=list)
    _values: list[tuple[str, str | None, str, bool]] = field(default_factory=list)
    _keys: set[str] = field(default_factory=set)

    def read(self) -> Reading[bool]:
        """Pass the call, and say whether it was closed."""
        cursor = self.tape.cursor
        while True:
            yield from cursor.skip(SPACE)
            if not (hit := (yield from cursor.accept(self.tags.argument))):
                return bool((yield from cursor.accept(self.tags.tail)))
            key, start, mends = self._key(hit), self.tape.mark(), len(self.repairs)
            self._keys.add(key)
            if not (found := (yield from self._value())):
                return False
            end, was_last = found
            raw, mended = self._trim(self.tape.text(start, end)), _NO_VALUE_CLOSER in self.repairs[mends:]
            self._values.append((key, hit.fields.get("type"), raw, mended))
            if was_last:
                return True

    def arguments(self) -> dict[str, Any]:
        """What was read, typed. Raises `Unreadable`."""
        arguments: dict[str, Any] = {}
        declared = self.schema.get("properties")
        missing = declared.keys() - self._keys if isinstance(declared, dict) else ()
        for key, stated, raw, mended in self._values:
            if self.tags.strays.are_in(raw, missing, mended=mended):
                raise Unreadable(f"the tags around the argument {key!r} do not match")
            value = type_value(raw, key, stated, self.tags.call, self.schema, self.tape.limits, self.repairs)
            if arguments.setdefault(key, value) != value:
                raise Unreadable(f"the argument {key!r} is given twice, with different values")
        return arguments

    def _value(self) -> Reading[tuple[int, bool] | None]:
        """Pass a value. Returns where it ended, and whether the call ended with it."""
        tape, cursor = self.tape, self.tape.cursor
        quoted_calls = 0
        loose_ends: list[tuple[int, int, str]] = []
        while hit := (yield from cursor.until(self.tags.in_value)):
            seen, end = self.tags.seen[hit.marker], tape.mark()
            if seen is _Seen.CALL:
                quoted_calls += 1
                yield from cursor.until(self.tags.argument)
                cursor.advance(1)
            elif quoted_calls:
                cursor.advance(hit.size or 1)
                if seen is _Seen.END_OF_CALL:
                    quoted_calls -= 1
                    yield from cursor.skip(SPACE)
                    yield from cursor.accept(self.tags.close)
            elif seen is _Seen.ARGUMENT and not loose_ends and self._starts_argument(hit, end):
                self.repairs.append(_NO_VALUE_CLOSER)
                return end, False
            elif seen is _Seen.END_OF_VALUE:
                cursor.advance(hit.size)
                return end, False
            elif seen is _Seen.END_OF_CALL:
                cursor.advance(hit.size)
                if (yield from self._call_may_end()):
                    return end, True
            elif seen is _Seen.LOOSE_END_THEN_CALL:
                cursor.advance(hit.size)
                self.repairs.append(_NO_VALUE_CLOSER)
                return end, True
            else:
                if seen is _Seen.LOOSE_END and len(loose_ends) < 2:
                    closed = cursor.ahead(hit.size) == self.tags.closer
                    loose_ends.append((end, end + hit.size, _NO_CALL_CLOSER if closed else _NO_VALUE_CLOSER))
                cursor.advance(hit.size or 1)
        # No proper end came, so a single loose one was the end after all.
        if len(loose_ends) != 1 or quoted_calls or cursor.cut:
            return None
        end, resume, repair = loose_ends[0]
        tape.rewind(resume)
        self.repairs.append(repair)
        return end, True

    def _call_may_end(self) -> Reading[bool]:
        if not (sequels := self.tags.sequels):
            return True
        cursor, end = self.tape.cursor, self.tape.mark()
        yield from cursor.skip(SPACE)
        may_end = bool((yield from cursor.peek(sequels))) or cursor.ends_within(sequels)
        self.tape.rewind(end)
        return may_end

    def _starts_argument(self, hit: Hit, position: int) -> bool:
        """Whether an opening tag inside a value is the next argument, and not text that quotes one."""
        if self.tags.on_own_lines and self.tape.text(position - 1, position) != "\n":
            return False
        key, declared = self._key(hit), self.schema.get("properties")
        return key not in self._keys and (not isinstance(declared, dict) or key in declared)

    def _key(self, hit: Hit) -> str:
        key = hit.fields["key"].strip()
        return key.replace("&quot;", '"').replace("&amp;", "&") if self.tags.call.escapes_keys else key

    def _trim(self, raw: str) -> str:
        if not self.tags.on_own_lines:
            return raw
        newline = "\r\n" if raw.startswith("\r\n") else "\n"
        return raw.removeprefix(newline).removesuffix(newline)
