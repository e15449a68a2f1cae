"""Templates compiled to patterns that can tell a match, no match, and "not yet" apart."""

import re
from collections.abc import Iterator
from typing import NamedTuple

FIELD = re.compile(r"\{(name|id|index|key|type)\}")

# Every part of a marker is bounded, which bounds the text that is ever held back and read again.
_SPACE = r"\s{0,128}+"
_FIELD_CHARS = 256
_TOKEN = re.compile(rf"{FIELD.pattern}|\s+|(?<=>)(?=<)|.", re.DOTALL)
_NOT_IN_KEY = r"<>\n"
_NOT_IN_NAME = r"\s<>\[\]{}()\"'`,"


def fill(template: str, **fields: object) -> str:
    """Put fields into a template in one pass, so that braces in them stay text."""
    return re.sub(r"\{(\w+)\}", lambda found: str(fields.get(found[1], found[0])), template)


def lead(template: str) -> str:
    """The fixed text with which a template starts."""
    return FIELD.split(template)[0].strip()


def _atoms(template: str) -> Iterator[tuple[str, str]]:
    """Each step of a template as a pattern, with the name of the field that it reads."""
    for token in _TOKEN.finditer(template):
        if field := token[1]:
            following = re.escape(template[token.end() : token.end() + 1])
            excluded = _NOT_IN_KEY if field == "key" else _NOT_IN_NAME
            if token.start():
                yield _SPACE, ""
            yield f"[^{excluded}{following}]{{1,{_FIELD_CHARS}}}+", field
            yield _SPACE, ""
        else:
            yield (re.escape(token[0]) if token[0].strip() else _SPACE), ""


class Marker:
    """A piece of markup. `then` has to follow it, but is not part of it."""

    def __init__(self, template: str, then: str = "", *, exact: bool = False) -> None:
        own = [(re.escape(char), "") for char in template] if exact else list(_atoms(template.strip()))
        ahead = list(_atoms(then.strip()))
        if own and ahead:
            ahead.insert(0, (_SPACE, ""))
        unnamed = "".join(atom for atom, _ in ahead)
        self.whole = re.compile(f"{self._join(own)}(?={unnamed})")
        first, *rest = (atom for atom, _ in own + ahead)
        # Matches the marker, or as much of it as there is before the text ends.
        self.start = re.compile(first + "".join(a if a == _SPACE else rf"(?:{a}|\Z)" for a in rest))

    @staticmethod
    def _join(atoms: list[tuple[str, str]]) -> str:
        last = {field: at for at, (_, field) in enumerate(atoms) if field}
        return "".join(
            f"(?P<{f}>{atom})" if last.get(f) == at else atom for at, (atom, f) in enumerate(atoms)
        )


class Hit(NamedTuple):
    """A marker that was found."""

    marker: Marker
    size: int
    fields: dict[str, str]


class Markers:
    """Markers that are looked for together. Where several match, the first wins."""

    def __init__(self, *markers: Marker) -> None:
        self._markers = markers
        self.start = re.compile("|".join(marker.start.pattern for marker in markers) or "(?!)")

    def at(self, text: str, position: int, ended: bool) -> Hit | bool:
        """The marker at `position`; else whether more text could still make one."""
        if position == len(text):
            return not ended
        for marker in self._markers:
            if marker.start.match(text, position):
                if found := marker.whole.match(text, position):
                    return Hit(marker, found.end() - position, found.groupdict())
                if not ended:
                    return True
        return False
