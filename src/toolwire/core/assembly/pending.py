"""A call that is still arriving, and what it turns out to be once the reply has ended."""

import re
from collections.abc import Mapping
from typing import Any

from toolwire.core.arguments import CutOff, Unreadable, read_value, schema_types
from toolwire.core.arguments.reading import checked, invalidated, read_call
from toolwire.core.assembly.fields import FieldDeltas, merged_fields
from toolwire.core.assembly.surrogates import join_halves
from toolwire.core.conversation import Call, InvalidToolCall, ToolCall
from toolwire.core.finish import ended_normally
from toolwire.core.limits import Limits

_STRUCTURE = re.compile(r'[{}"\\]')
_RESENT = "took the last of the arguments that the server sent more than once"
_WAYS_TO_TAKE_SOME = (
    "properties",
    "additionalProperties",
    "patternProperties",
    "$ref",
    "anyOf",
    "oneOf",
    "allOf",
)


class PendingCall:
    """A call that is still arriving.

    Attributes:
        echoes: The closed call that this one may turn out merely to repeat.
        problem: The server's own reason why the call must not run.
    """

    def __init__(
        self, position: int, index: Any, limits: Limits, echoes: "PendingCall | None" = None
    ) -> None:
        self.position = position
        self.index = index
        self.echoes = echoes
        self.id = ""
        self.name = ""
        self.problem = ""
        self.arguments = Fragments(limits)
        self.fields: FieldDeltas = []
        self._limits = limits

    def restart(self, arguments: str) -> None:
        self.arguments = Fragments(self._limits)
        self.arguments.add(arguments)

    def finished(
        self, parameters: Mapping[str, Any] | None, finish_reason: str | None, *, last: bool
    ) -> Call:
        """The whole or invalid call. `parameters` is its tool's schema, if that is known."""
        text = join_halves(self.arguments.text(), "surrogatepass")
        if text.strip() in ("", "null", "{}"):
            call = self._without_arguments(text, parameters, finish_reason, last=last)
        else:
            call = self._with_arguments(text, parameters, finish_reason)
        if self.problem and isinstance(call, ToolCall):
            call = invalidated(call, self.problem)
        if isinstance(call, InvalidToolCall):
            call.raw = join_halves(call.raw)
            if last and finish_reason and not ended_normally(finish_reason):
                call.reason += f" (the reply was stopped early: {finish_reason})"
        call.provider_fields = merged_fields(self.fields) if self.fields else {}
        return call

    def may_complete(self, earlier: "PendingCall") -> bool:
        """Whether `earlier` may be an unfinished copy of this call that the server closed.

        For example, `{"path": "/da"}` and then `{"path": "/data"}` under one id.
        """
        stem = earlier.arguments.text().rstrip('"]} \n')
        return bool(self.id) and self.id == earlier.id and self.arguments.text().startswith(stem)

    def _read(self, text: str) -> Call:
        return read_call(self.id, join_halves(self.name), text, self._limits)

    def _with_arguments(self, text: str, parameters: Mapping[str, Any] | None, finish: str | None) -> Call:
        call, resent = self._read(text), self.arguments.resent
        snapshot = self.arguments.snapshot()
        # Only for flat arguments. With nesting, `{"filter": ` and `{"filter": {}}` may be one truncated call.
        if isinstance(call, InvalidToolCall) and snapshot and ended_normally(finish) and _is_flat(parameters):
            call, resent = self._read(join_halves(snapshot, "surrogatepass")), True
        if resent and isinstance(call, ToolCall):
            call.repairs += (_RESENT,)
        return call

    def _without_arguments(
        self, text: str, parameters: Mapping[str, Any] | None, finish: str | None, *, last: bool
    ) -> Call:
        """A call with empty arguments. They are right for a tool without parameters.

        But a call that was truncated right after its name looks the same, so the finish reason decides.
        """
        name, written = join_halves(self.name), text.strip()
        if written:  # Some servers send `{}` as a placeholder ahead of the real arguments.
            may_be_cut = bool(parameters) and not takes_none(parameters) and not ended_normally(finish)
        else:
            may_be_cut = not ended_normally(finish) and not (
                takes_none(parameters) and (not last or finish is None)
            )
        if may_be_cut:
            return InvalidToolCall(self.id, name, text, "the call is cut off before its arguments")
        return checked(
            ToolCall(self.id, name, {}, ("read null as no arguments",) if written == "null" else ())
        )


class Fragments:
    """One call's argument text, which servers send in fragments, as growing snapshots, or twice.

    A piece that starts with all the text before it is usually a snapshot. But `{"a": ` followed by
    `{"a": 1}` may as well be a nested object, so both readings are kept while both can be true.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pieces: list[str] = []
        self.size = 0
        self.resent = False
        self._snapshot_at = 0
        self._snapshot_size = 0
        self._restart_scan()

    def _restart_scan(self) -> None:
        self._scanned = self._depth = 0
        self._opened = self._in_string = self._escaping = False

    def add(self, piece: str) -> None:
        length = len(piece)
        if length >= self._snapshot_size > 0 and self._is_snapshot(piece):
            self._snapshot_at, self._snapshot_size = len(self.pieces), 0
            if self.resent or not self._can_be_fragment(piece):
                self.pieces = []  # Events of progress still refer to the old list.
                self._snapshot_at = self.size = 0
                self.resent = True
                self._restart_scan()
        self.pieces.append(piece)
        self._snapshot_size += length
        self.size += length
        if self.size > self._limits.argument_chars:
            raise self._limits.passed("argument_chars")

    def text(self) -> str:
        return "".join(self.pieces)

    def snapshot(self) -> str | None:
        """The text if the latest restart was a snapshot, or None if that cannot be so."""
        return "".join(self.pieces[self._snapshot_at :]) if self._snapshot_at else None

    def is_placeholder(self) -> bool:
        """Whether this is the `{}` that some servers send ahead of the real arguments."""
        return self.size == 2 and self.text() == "{}"

    def is_closed(self) -> bool:
        """Whether an object has opened and closed. Each character is looked at once, however often asked."""
        for piece in self.pieces[self._scanned :]:
            escaped_at = 0 if self._escaping else -1
            for mark in _STRUCTURE.finditer(piece):
                if mark.start() == escaped_at:
                    continue
                if mark[0] == "\\":
                    escaped_at = mark.end()
                elif mark[0] == '"':
                    self._in_string = not self._in_string
                elif not self._in_string:
                    self._depth += 1 if mark[0] == "{" else -1
                    self._opened = True
            self._escaping = escaped_at == len(piece)
        self._scanned = len(self.pieces)
        return self._opened and self._depth <= 0

    def _is_snapshot(self, piece: str) -> bool:
        so_far = "".join(self.pieces[self._snapshot_at :])
        return piece.startswith(so_far) and so_far.lstrip().startswith("{")

    def _can_be_fragment(self, piece: str) -> bool:
        if self.is_closed():
            return False
        try:
            read_value(self.text() + piece, self._limits)
        except Unreadable as reason:
            return isinstance(reason, CutOff)
        return True


def takes_none(parameters: Mapping[str, Any] | None) -> bool:
    return parameters is not None and not any(map(parameters.get, _WAYS_TO_TAKE_SOME))


def _is_flat(parameters: Mapping[str, Any] | None) -> bool:
    properties = (parameters or {}).get("properties")
    if not isinstance(properties, Mapping) or not properties:
        return False
    kinds = [schema_types(schema, parameters) for schema in properties.values()]
    return all(kind and kind.isdisjoint(("object", "array")) for kind in kinds)
