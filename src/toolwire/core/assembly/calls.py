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


def join_surrogates(text: str, lone_halves: str = "replace") -> str:
    """`text` with each surrogate pair as one character. `lone_halves` is the codec's `errors` mode."""
    if text.isascii() or not has_surrogate(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", lone_halves)


def join_surrogates_within(value: Any) -> Any:
    """`join_surrogates` on each string of a JSON value.

    A lone surrogate cannot be encoded, so it would make every later request of the conversation fail.
    """
    if isinstance(value, dict):
        return {join_surrogates_within(key): join_surrogates_within(item) for key, item in value.items()}
    if isinstance(value, list):
        return [join_surrogates_within(item) for item in value]
    return join_surrogates(value) if isinstance(value, str) else value


class SurrogateJoiner:
    """Holds back a high surrogate at the end of a piece of text until the next piece completes it."""

    def __init__(self) -> None:
        self.held = ""

    def join_next(self, piece: str) -> str:
        text, self.held = self.held + piece, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self.held = text[:-1], text[-1]
        return join_surrogates(text)

    def flush(self) -> str:
        text, self.held = join_surrogates(self.held), ""
        return text


# Fields that toolwire does not read but keeps, put together from their deltas.

FieldDeltas = list[dict[str, Any]]


def keep_field(deltas: FieldDeltas, name: str, value: Any) -> int:
    """Keep one delta, and return about how many characters it holds."""
    deltas.append({name: value})
    return len(value if isinstance(value, str) else repr(value))


def merged_fields(deltas: FieldDeltas) -> dict[str, Any]:
    fields = {name: _MERGERS.get(name, _merge)(values) for name, values in _by_key(deltas).items()}
    return {**join_surrogates_within(fields)}


def _merge(deltas: list[Any]) -> Any:
    """Merge one field's deltas. A repeated value is kept once. Strings, lists and objects are joined."""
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
    """Merge the deltas of `reasoning_details`.

    Neighbouring items with the same type and index are pieces of one detail. An encrypted item, which has
    `data`, always arrives whole.
    """
    runs: list[list[dict[str, Any]]] = []
    for delta in deltas:
        for item in delta if isinstance(delta, list) else [delta]:
            if not isinstance(item, dict):
                continue
            before = runs[-1][-1] if runs else None
            if (
                before
                and "data" not in item
                and all(before.get(key) == item.get(key) for key in ("type", "index"))
            ):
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
# For names such as stock<arg_key>..., stock(item=...) and stock[ARGS]{...}: the format to read each in, and
# the markup that the server's parser removed.
_MARKUP_AROUND_NAME = (
    ("glm", "<tool_call>{}</tool_call>"),
    ("mistral", "[TOOL_CALLS]{}"),
    ("qwen-xml", "<tool_call><function={}</function></tool_call>"),
)


def take_arguments_from_name(call: ToolCall, schemas: Mapping[str, Any]) -> None:
    """Mend the call, if its name is one whole call to a bound tool and it has no other arguments."""
    if call.args or not _NAME_AND_MORE.match(call.name):
        return
    for format, markup in _MARKUP_AROUND_NAME:
        scanner = TextScanner(resolve_format(format), dict(schemas), leaked=True)
        scanner.feed(markup.format(call.name))
        scanner.end()
        found = scanner.calls[0] if len(scanner.calls) == 1 else None
        # A repair could complete a name that was cut off, so the only one allowed is reading Python's syntax.
        is_whole = (
            found and call.name.strip() in found.raw and all("Python" in repair for repair in found.repairs)
        )
        if found and is_whole and found.args is not None:
            call.name, call.args = found.name, found.args
            call.repairs += ("took the arguments that the server left in the name",)
            return


# A call that is still arriving, and what it turns out to be once the reply has ended.

_STRUCTURE = re.compile(r'[{}"\\]')
_RESENT = "took the last of the arguments that the server sent more than once"
_KEYWORDS_THAT_ALLOW_ARGUMENTS = (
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
        may_repeat: An earlier, complete call, of which this one may turn out to be a mere repeat.
        server_reason: Why the call must not run, if the server has said so.
    """

    def __init__(
        self, position: int, index: Any, limits: Limits, may_repeat: "PendingCall | None" = None
    ) -> None:
        self.position = position
        self.index = index
        self.may_repeat = may_repeat
        self.id = ""
        self.name = ""
        self.server_reason = ""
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
        text = join_surrogates(self.arguments.text(), "surrogatepass")
        if text.strip() in ("", "null", "{}"):
            call = self._without_arguments(text, parameters, finish_reason, last=last)
        else:
            call = self._with_arguments(text, parameters, finish_reason)
        if self.server_reason and isinstance(call, ToolCall):
            call = invalidated(call, self.server_reason)
        if isinstance(call, InvalidToolCall):
            call.raw = join_surrogates(call.raw)
            if last and finish_reason and not ended_normally(finish_reason):
                call.reason += f" (the reply was stopped early: {finish_reason})"
        call.provider_fields = merged_fields(self.fields) if self.fields else {}
        return call

    def may_complete(self, earlier: "PendingCall") -> bool:
        """Whether `earlier` may be an unfinished copy of this call that the server closed.

        For example, `{"path": "/da"}` and then `{"path": "/data"}` under one id.
        """
        unclosed_text = earlier.arguments.text().rstrip('"]} \n')
        return bool(self.id) and self.id == earlier.id and self.arguments.text().startswith(unclosed_text)

    def _read(self, text: str) -> Call:
        return read_call(self.id, join_surrogates(self.name), text, self._limits)

    def _with_arguments(self, text: str, parameters: Mapping[str, Any] | None, finish: str | None) -> Call:
        call, resent = self._read(text), self.arguments.resent
        snapshot = self.arguments.snapshot()
        # Fall back on the last snapshot, but only if no argument can be an object. Otherwise the pieces
        # `{"filter": ` and `{"filter": {}}` may be the fragments of one truncated call.
        if isinstance(call, InvalidToolCall) and snapshot and ended_normally(finish) and _is_flat(parameters):
            call, resent = self._read(join_surrogates(snapshot, "surrogatepass")), True
        if resent and isinstance(call, ToolCall):
            call.repairs += (_RESENT,)
        return call

    def _without_arguments(
        self, text: str, parameters: Mapping[str, Any] | None, finish: str | None, *, last: bool
    ) -> Call:
        """A call with empty arguments. They are right for a tool without parameters.

        But a call that was truncated right after its name looks the same, so the finish reason decides.
        """
        name, written = join_surrogates(self.name), text.strip()
        if written:  # Some servers send `{}` as a placeholder ahead of the real arguments.
            may_be_cut = (
                bool(parameters) and not takes_no_arguments(parameters) and not ended_normally(finish)
            )
        else:
            is_known_empty = takes_no_arguments(parameters) and (not last or finish is None)
            may_be_cut = not ended_normally(finish) and not is_known_empty
        if may_be_cut:
            return InvalidToolCall(self.id, name, text, "the call is cut off before its arguments")
        return invalid_if_unusable(
            ToolCall(self.id, name, {}, ("read null as no arguments",) if written == "null" else ())
        )


class Fragments:
    """One call's argument text, which servers send in fragments, as growing snapshots, or twice.

    A snapshot is a piece that repeats all the text so far, and replaces it. But two fragments of a nested
    object can look the same: `{"a": ` followed by `{"a": 1}`. While both readings are possible, `text` gives
    the pieces joined and `snapshot` gives the last snapshot. `resent` is set once text has been replaced.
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
                self.pieces = []  # Not cleared in place: progress events refer to the old list.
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
        """The text from the last piece that may be a snapshot; None if no such piece is undecided."""
        return "".join(self.pieces[self._snapshot_at :]) if self._snapshot_at else None

    def is_placeholder(self) -> bool:
        """Whether this is the `{}` that some servers send ahead of the real arguments."""
        return self.size == 2 and self.text() == "{}"

    def is_closed(self) -> bool:
        """Whether the JSON object has opened and closed. Repeated calls scan only the new pieces."""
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
        """Whether the text so far plus `piece` is a value, or the start of one."""
        if self.is_closed():
            return False
        try:
            read_value(self.text() + piece, self._limits)
        except Unreadable as reason:
            return isinstance(reason, CutOff)
        return True


def takes_no_arguments(parameters: Mapping[str, Any] | None) -> bool:
    return parameters is not None and not any(map(parameters.get, _KEYWORDS_THAT_ALLOW_ARGUMENTS))


def _is_flat(parameters: Mapping[str, Any] | None) -> bool:
    """Whether the schema lists its arguments, and none of them can be an object or an array."""
    properties = (parameters or {}).get("properties")
    if not isinstance(properties, Mapping) or not properties:
        return False
    kinds = [schema_types(schema, parameters) for schema in properties.values()]
    return all(kind and kind.isdisjoint(("object", "array")) for kind in kinds)


_LONGEST_NAME = 1024
_CONFLICTING_REPEAT = "the call came more than once under one id, with different arguments"


class CallCollector:
    """Collects one reply's structured calls.

    Attributes:
        size: How many characters it holds.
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
            call = self._call_for_piece(piece.index, piece.id, piece.name, piece.arguments, opens=piece.opens)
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
        call.server_reason = end.problem or call.server_reason
        if end.arguments is not None:
            self.size += len(end.arguments) - call.arguments.size
            call.restart(end.arguments)

    def finish(self, finish_reason: str | None, *, ends_reply: bool, at_cap: bool) -> dict[PendingCall, Call]:
        """The finished call for each pending one, without repeats.

        `ends_reply` is whether no text came after the last piece of a call. `at_cap` is whether the reply
        used all of its `max_tokens`.
        """
        calls: dict[PendingCall, Call] = {}
        for pending in self.pending:
            if pending.may_repeat and not pending.arguments.size:
                continue
            parameters = self._tools.get(bound_name(pending.name, self._tools))
            call = pending.finished(parameters, finish_reason, last=pending is self._latest)
            if isinstance(call, ToolCall) and parameters is None:
                take_arguments_from_name(call, self._tools)
            if isinstance(call, ToolCall):
                is_last = ends_reply and pending is self._latest and not takes_no_arguments(parameters)
                if reason := why_finish_spoils_call(finish_reason, is_last=is_last, at_cap=at_cap):
                    call = invalidated(call, reason)
            first = calls.get(pending.may_repeat) if pending.may_repeat else None
            if isinstance(first, ToolCall) and isinstance(call, ToolCall) and first.args == call.args:
                first.repairs += ("dropped a repeat of the call",)
                first.provider_fields = {**call.provider_fields, **first.provider_fields}
            elif pending.may_repeat and pending.may_complete(pending.may_repeat):
                raw = join_surrogates(pending.arguments.text())
                calls[pending.may_repeat] = InvalidToolCall(pending.id, call.name, raw, _CONFLICTING_REPEAT)
            else:
                calls[pending] = call
        return calls

    def _call_for_piece(
        self, index: Any, call_id: str, name: str, piece: str, *, opens: bool
    ) -> PendingCall | None:
        """The call that a piece with an id, a name or an unknown index belongs to."""
        call = None if opens else self._candidate(index, call_id, name, piece)
        if call is None:
            if not (call_id or name or piece):
                return None
            call = self._open(index)
        elif name and call.name:
            call = self._after_name(call, call_id, name, piece)
        elif self._starts_new_call(call, call_id, piece):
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
        """The earlier call that this piece may continue; None if it has to start a new one."""
        same_id = self._by_id.get(call_id) if call_id else None
        if index is None:
            return same_id or self._latest
        if index in self._by_index:
            at_index = self._by_index[index]
            return same_id if same_id and same_id.index == index and at_index.id != call_id else at_index
        if _is_continuation(piece):
            return same_id or self._latest
        if name or (call_id and not same_id):
            return None
        # Some servers count every fragment of a call as a new index.
        unfinished = same_id or self._latest
        return unfinished if unfinished and not unfinished.arguments.is_closed() else None

    def _starts_new_call(self, call: PendingCall, call_id: str, piece: str) -> bool:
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
        if _is_continuation(piece):
            return call
        if is_new_id:
            opens = not piece or (arguments.is_closed() and not piece.isspace())
            return self._open(call.index) if opens else call
        if arguments.is_closed() and not arguments.is_placeholder() and not piece.isspace():
            return self._open(call.index, may_repeat=call.may_repeat or call)
        return call

    def _longer_name(self, call: PendingCall, name: str) -> str | None:
        """The call's name with `name` as its next piece or snapshot; None if `name` is another call's."""
        joined = call.name + name
        if joined in self._tools:
            return joined
        if call.arguments.size or (call.name in self._tools and name in self._tools):
            return None
        return name if name.startswith(call.name) else joined

    def _open(self, index: Any, may_repeat: PendingCall | None = None) -> PendingCall:
        if len(self.pending) >= self._limits.calls:
            raise self._limits.passed("calls")
        self.pending.append(PendingCall(len(self.pending), index, self._limits, may_repeat))
        return self.pending[-1]


def _is_continuation(piece: str) -> bool:
    """Whether a piece can only continue earlier arguments, as `, "nights": 2}` does."""
    return piece.lstrip().startswith((",", ":", "}", "]"))
