"""Tells a raw value that quotes tags from one that has swallowed a call's damaged markup."""

import re
from collections.abc import Container

from toolwire.formats.markers import lead

_FIRST_TAG = re.compile(r"\s*([\w.-]{0,200}<[^<>\n]{0,200}>)")
_WORD = re.compile(r"[\w.-]+")
_CLOSING_TAG = re.compile(r"</([^<>\s]+)>?")


class StrayTags:
    """The check for one spelling of an argument."""

    def __init__(self, opener: str, closer: str) -> None:
        self._on_own_lines = opener.endswith("\n")
        self._closer = closer
        is_xml = closer.startswith("</")
        self._start = "<" + closer[2:].removesuffix(">") if is_xml else lead(opener)

    def are_in(self, raw: str, missing_keys: Container[str], *, mended: bool) -> bool:
        """Whether `raw` has a second reading. A value whose end was `mended` gets no benefit of the doubt."""
        if mended and _ends_in_unopened_tag(raw):
            return True
        before, closer, after = raw.rpartition(self._closer)
        if not closer or before.count(self._start) > before.count(closer):
            return False
        return mended or (self._could_end(before) and self._is_markup(after, missing_keys))

    def _could_end(self, value: str) -> bool:
        """Whether a closer after `value` stands where the model's template would put it."""
        if self._on_own_lines:
            return value.endswith("\n") and not value.isspace()
        return bool(value[-1:].strip())

    def _is_markup(self, rest: str, missing_keys: Container[str]) -> bool:
        """Whether `rest` is nothing, as after a doubled closer, or an argument with a damaged opener."""
        if not (tag := _FIRST_TAG.match(rest)):
            return not rest.strip()
        return self._start in rest or any(word in missing_keys for word in _WORD.findall(tag[1]))


def _ends_in_unopened_tag(raw: str) -> bool:
    before, bracket, last = raw.rstrip().rpartition("<")
    tag = _CLOSING_TAG.fullmatch(bracket + last)
    return tag is not None and f"<{tag[1]}" not in before
