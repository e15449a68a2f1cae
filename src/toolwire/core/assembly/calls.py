"""Joins the pieces of a reply's calls, however a server numbers, repeats or splits them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from toolwire.core.arguments import CutOff, Unreadable, read_value, schema_types
from toolwire.core.arguments.reading import invalid_if_unusable, invalidated, read_call
from toolwire.core.conversation import Call, InvalidToolCall, ToolCall
from toolwire.core.deltas import CallEnd, CallPiece
from toolwire.core.errors import StreamError
from toolwire.core.finish import ended_normally, why_finish_spoils_call
from toolwire.core.history.content import DETAIL_TEXTS
from toolwire.core.limits import Limits
from toolwire.core.tools import bound_name
from toolwire.formats.registry import resolve_format
from toolwire.formats.scanner import TextScanner

# Gateways written in JavaScript or Java cut text between the two halves of a surrogate pair.

has_surrogate = re.compile("[\ud800-\udfff]").search


def join_halves(text: str, lone_halves: str = "replace") -> str:
    """`text` with each pair made one character; `lone_halves` is a codec's `errors` for the rest."""
    if text.isascii() or not has_surrogate(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", lone_halves)


def join_halves_within(value: Any) -> Any:
    """A JSON value that can be encoded. One lone half would fail every later request of its thread."""
    if isinstance(value, dict):
        return {join_halves_within(key): join_halves_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return [join_halves_within(item) for item in value]
    return join_halves(value) if isinstance(value, str) else value


class HalfHolder:
    """Holds a trailing first half back until the next piece of a text brings the second."""

    def __init__(self) -> None:
        self.held = ""

    def join_next(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return join_halves(text)

    def flush(self) -> str:
        text, self.held = join_halves(self.held), ""
        return text


# Fields that toolwire does not read but keeps, put together from their deltas.

FieldDeltas = list[dict[str, Any]]


def keep_field(deltas: FieldDeltas, name: str, value: Any) -> int:
    """Keep one delta, and return about how many characters it holds."""
    deltas.append({name: value})
    return len(value if isinstance(value, str) else repr(value))


def merged_fields(deltas: FieldDeltas) -> dict[str, Any]:
    fields = {name: _MERGERS.get(name, _merge)(values) for name, values in _by_key(deltas).items()}
    return {**join_halves_within(fields)}


def _merge(deltas: list[Any]) -> Any:
    """A value that is repeated stands once; differing strings, lists and objects are joined."""
    last = deltas[-1]
    if all(delta == last for delta in deltas):
        return last
    if any(type(delta) is not type(last) for delta in deltas):
        return last
    if isinstance(last, str):
        return _join(deltas)
    if isinstance(last, list):
        return [item for delta in deltas for item in delta]
    if isinstance(last, dict):
        return {key: _merge(values) for key, values in _by_key(deltas).items()}
    return last


def _join(deltas: list[Any]) -> str:
    return "".join(map(str, deltas))


def _by_key(deltas: list[dict[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for delta in deltas:
        for key, value in delta.items():
            if value is not None:
                values[key].append(value)
    return values


def _merge_details(deltas: list[Any]) -> list[Any]:
    """Neighbours of one type and index are pieces of one detail. Encrypted ones come whole."""
    runs: list[list[dict[str, Any]]] = []
    for delta in deltas:
        for item in delta if isinstance(delta, list) else [delta]:
            if not isinstance(item, dict):
                continue
            before = runs[-1][-1] if runs else None
            if before and "data" not in item and all(before.get(k) == item.get(k) for k in ("type", "index")):
                runs[-1].append(item)
            else:
                runs.append([item])
    return [
        {
            key: _join(values) if key in DETAIL_TEXTS else next(filter(None, values[::-1]), values[-1])
            for key, values in _by_key(run).items()
        }
        for run in runs
    ]


_MERGERS: dict[str, Any] = {"reasoning_details": _merge_details, "refusal": _join}


# A call whose arguments the server's parser has left in its name.

_NAME_AND_MORE = re.compile(r"\s*[\w.-]+>?\s*[<\[({]")
# The markup that the parser took off: stock<arg_key>..., stock(item=...), stock[ARGS]{...}
_FRAMES = (
    ("glm", "<tool_call>{}</tool_call>"),
    ("mistral", "[TOOL_CALLS]{}"),
    ("qwen-xml", "<tool_call><function={}</function></tool_call>"),
)


def take_arguments_from_name(call: ToolCall, schemas: Mapping[str, Any]) -> None:
    """Mend the call, if its name is one whole call to a bound tool and it has no other arguments."""
    for format, frame in _FRAMES if not call.args and _NAME_AND_MORE.match(call.name) else ():
        scanner = TextScanner(resolve_format(format), dict(schemas), leaked=True)
        scanner.feed(frame.format(call.name))
        scanner.end()
        found = scanner.calls[0] if len(scanner.calls) == 1 else None
        # A repair could supply an end that the name lacks. Only the syntax may be another.
        is_whole = found and call.name.strip() in found.raw and all("Python" in r for r in found.repairs)
        if found and is_whole and found.args is not None:
            call.name, call.args = found.name, found.args
            call.repairs += ("took the arguments that the server left in the name",)
            return


# A call that is still arriving, and what it turns out to be once the reply has ended.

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
        return invalid_if_unusable(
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
                if reason := why_finish_spoils_call(finish_reason, is_last=is_last, at_cap=at_cap):
                    call = invalidated(call, reason)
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
