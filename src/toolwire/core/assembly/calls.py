"""Sorts the pieces of structured calls into calls, however a server numbers, repeats or splits them."""

from collections.abc import Mapping
from typing import Any

from toolwire.core.arguments.reading import invalidated
from toolwire.core.assembly.fields import keep_field
from toolwire.core.assembly.names import take_arguments_from_name
from toolwire.core.assembly.pending import PendingCall, takes_none
from toolwire.core.assembly.surrogates import join_halves
from toolwire.core.conversation import Call, InvalidToolCall, ToolCall
from toolwire.core.deltas import CallEnd, CallPiece
from toolwire.core.errors import StreamError
from toolwire.core.finish import why_doubted
from toolwire.core.limits import Limits
from toolwire.core.tools import bound_name

_LONGEST_NAME = 1024
_TWO_WAYS = "the call came more than once under one id, with different arguments"


class CallSorter:
    """Collects one reply's structured calls.

    Attributes:
        size: The characters that it holds.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]], limits: Limits) -> None:
        self._tools = tools
        self._limits = limits
        self.pending: list[PendingCall] = []
        self._by_index: dict[Any, PendingCall] = {}
        self._by_id: dict[str, PendingCall] = {}
        self._latest: PendingCall | None = None
        self.size = 0

    def add(self, piece: CallPiece) -> PendingCall | None:
        """Take one piece, and return the call that it belongs to."""
        call = self._by_index.get(piece.index)
        if call is None or piece.opens or piece.name or piece.id:
            call = self._place(piece.index, piece.id, piece.name, piece.arguments, opens=piece.opens)
            if call is None:
                return None
        self._latest = call
        if piece.fields:
            for key, value in piece.fields.items():
                self.size += keep_field(call.fields, key, value)
        if piece.arguments:
            arguments = call.arguments
            self.size -= arguments.size
            arguments.add(piece.arguments)
            self.size += arguments.size
        return call

    def close(self, end: CallEnd) -> None:
        # A call may have come with no id, name or arguments at all.
        known = self._latest if end.index is None else self._by_index.get(end.index)
        call = self._by_index[end.index] = known or self._open(end.index)
        call.problem = end.problem or call.problem
        if end.arguments is not None:
            self.size += len(end.arguments) - call.arguments.size
            call.restart(end.arguments)

    def finish(self, finish_reason: str | None, *, ends_reply: bool, at_cap: bool) -> dict[PendingCall, Call]:
        """`ends_reply` says that no text came after the last piece of a call."""
        calls: dict[PendingCall, Call] = {}
        for pending in self.pending:
            if pending.echoes and not pending.arguments.size:
                continue
            parameters = self._tools.get(bound_name(pending.name, self._tools))
            call = pending.finished(parameters, finish_reason, last=pending is self._latest)
            if isinstance(call, ToolCall) and parameters is None:
                take_arguments_from_name(call, self._tools)
            if isinstance(call, ToolCall):
                is_last = ends_reply and pending is self._latest and not takes_none(parameters)
                if doubt := why_doubted(finish_reason, is_last=is_last, at_cap=at_cap):
                    call = invalidated(call, doubt)
            first = calls.get(pending.echoes) if pending.echoes else None
            if isinstance(first, ToolCall) and isinstance(call, ToolCall) and first.args == call.args:
                first.repairs += ("dropped a repeat of the call",)
                first.provider_fields = {**call.provider_fields, **first.provider_fields}
            elif pending.echoes and pending.may_complete(pending.echoes):
                raw = join_halves(pending.arguments.text())
                calls[pending.echoes] = InvalidToolCall(pending.id, call.name, raw, _TWO_WAYS)
            else:
                calls[pending] = call
        return calls

    def _place(self, index: Any, call_id: str, name: str, piece: str, *, opens: bool) -> PendingCall | None:
        """The call that a piece with an id, a name or an unknown index belongs to."""
        call = None if opens else self._candidate(index, call_id, name, piece)
        if call is None:
            if not (call_id or name or piece):
                return None
            call = self._open(index)
        elif name and call.name:
            call = self._after_name(call, call_id, name, piece)
        elif self._starts_anew(call, call_id, piece):
            call = self._open(index)
        call.name = call.name or name
        if len(call.name) > _LONGEST_NAME:
            raise StreamError(f"A tool call's name is longer than {_LONGEST_NAME} characters.")
        if call_id and not call.id:
            call.id = call_id
            self.size += len(call_id)
        if call_id == call.id:
            self._by_id[call_id] = call
        if index is not None:
            self._by_index[index] = call
        return call

    def _candidate(self, index: Any, call_id: str, name: str, piece: str) -> PendingCall | None:
        same_id = self._by_id.get(call_id) if call_id else None
        if index is None:
            return same_id or self._latest
        if index in self._by_index:
            at_index = self._by_index[index]
            return same_id if same_id and same_id.index == index and at_index.id != call_id else at_index
        if _can_only_go_on(piece):
            return same_id or self._latest
        if name or (call_id and not same_id):
            return None
        # Some servers count every fragment of a call as a new index.
        unfinished = same_id or self._latest
        return unfinished if unfinished and not unfinished.arguments.is_closed() else None

    def _starts_anew(self, call: PendingCall, call_id: str, piece: str) -> bool:
        """Whether a piece without a name starts a call: a new id and `{"b"`, after a whole `{"a": 1}`."""
        is_new_id = bool(call_id and call.id) and call_id != call.id
        return is_new_id and call.arguments.is_closed() and piece.lstrip().startswith("{")

    def _after_name(self, call: PendingCall, call_id: str, name: str, piece: str) -> PendingCall:
        """The call for a piece that has a name, when `call` has a name already.

        After "get_", the name "weather" completes it. After "get_weather", the same name is a repeat, or
        starts a second call if the first one's arguments are whole. Any other name starts another call.
        """
        is_new_id = bool(call_id and call.id) and call_id != call.id
        if name != call.name:
            longer = None if is_new_id else self._longer_name(call, name)
            if longer is None:
                return self._open(call.index)
            call.name = longer
            return call
        arguments = call.arguments
        if _can_only_go_on(piece):
            return call
        if is_new_id:
            opens = not piece or (arguments.is_closed() and not piece.isspace())
            return self._open(call.index) if opens else call
        if arguments.is_closed() and not arguments.is_placeholder() and not piece.isspace():
            return self._open(call.index, echoes=call.echoes or call)
        return call

    def _longer_name(self, call: PendingCall, name: str) -> str | None:
        joined = call.name + name
        if joined in self._tools:
            return joined
        if call.arguments.size or (call.name in self._tools and name in self._tools):
            return None
        return name if name.startswith(call.name) else joined

    def _open(self, index: Any, echoes: PendingCall | None = None) -> PendingCall:
        if len(self.pending) >= self._limits.calls:
            raise self._limits.passed("calls")
        self.pending.append(PendingCall(len(self.pending), index, self._limits, echoes))
        return self.pending[-1]


def _can_only_go_on(piece: str) -> bool:
    """Whether a piece can only continue earlier arguments, as `, "nights": 2}` does."""
    return piece.lstrip().startswith((",", ":", "}", "]"))
