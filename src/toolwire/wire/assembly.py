"""Sorts `tool_calls` deltas into calls, however a server numbers, repeats or splits them."""

from collections.abc import Mapping
from typing import Any

from toolwire.errors import StreamError
from toolwire.events import CallProgress
from toolwire.limits import Limits
from toolwire.wire.calls import Call, InvalidToolCall, ToolCall, to_json
from toolwire.wire.drafts import Draft
from toolwire.wire.ids import given_id
from toolwire.wire.surrogates import join_halves

_OTHER_ARGUMENT_KEYS = ("args", "parameters", "input")
_ENTRY_KEYS = frozenset({"index", "id", "type", "function", "name", "arguments", *_OTHER_ARGUMENT_KEYS})
_LONGEST_NAME = 1024
_TWO_WAYS = "the call came more than once under one id, with different arguments"


class CallAssembler:
    """Collects one reply's structured calls.

    Attributes:
        size: The characters that it holds.
    """

    def __init__(self, tools: Mapping[str, Mapping[str, Any]], limits: Limits) -> None:
        self._tools = tools
        self._limits = limits
        self.drafts: list[Draft] = []
        self._by_index: dict[Any, Draft] = {}
        self._by_id: dict[str, Draft] = {}
        self._latest: Draft | None = None
        self.size = 0

    def add(self, entry: Mapping[str, Any], *, whole: bool = False) -> CallProgress | None:
        """Take one entry of `tool_calls`. In a `whole` message each entry is a call of its own."""
        function = entry.get("function") or entry
        index, name, piece = entry.get("index"), function.get("name"), function.get("arguments")
        if piece is None:
            piece = next(filter(None, map(function.get, _OTHER_ARGUMENT_KEYS)), None)
        if not isinstance(piece, str):
            piece = "" if piece is None else to_json(piece)
        draft = self._by_index.get(index)
        if whole or draft is None or name or entry.get("id"):
            draft = self._place(index, given_id(entry.get("id")), str(name or ""), piece, whole=whole)
            if draft is None:
                return None
        self._latest = draft
        if not _ENTRY_KEYS.issuperset(entry):
            for key, value in entry.items():
                if key not in _ENTRY_KEYS and value is not None:
                    self.size += draft.fields.add(key, value)
        if not piece:
            return None
        arguments = draft.arguments
        self.size -= arguments.size
        arguments.add(piece)
        self.size += arguments.size
        return CallProgress(draft.position, draft.name, piece if piece.isascii() else join_halves(piece))

    def finish(self, finish_reason: str | None) -> list[Call]:
        calls: dict[Draft, Call] = {}
        for draft in self.drafts:
            if draft.echoes and not draft.arguments.size:
                continue
            call = draft.judge(self._tools.get(draft.name), finish_reason, last=draft is self._latest)
            first = calls.get(draft.echoes) if draft.echoes else None
            if isinstance(first, ToolCall) and isinstance(call, ToolCall) and first.args == call.args:
                first.repairs += ("dropped a repeat of the call",)
                first.provider_fields = {**call.provider_fields, **first.provider_fields}
            elif draft.echoes and draft.may_complete(draft.echoes):
                calls[draft.echoes] = InvalidToolCall(draft.id, draft.name, draft.arguments.text(), _TWO_WAYS)
            else:
                calls[draft] = call
        return list(calls.values())

    def _place(self, index: Any, call_id: str, name: str, piece: str, *, whole: bool) -> Draft | None:
        """The draft that an entry with an id, a name or an unknown index belongs to."""
        draft = None if whole else self._candidate(index, call_id, name, piece)
        if draft is None:
            if not (call_id or name or piece):
                return None
            draft = self._open(index)
        elif name and draft.name:
            draft = self._after_name(draft, call_id, name, piece)
        elif self._starts_anew(draft, call_id, piece):
            draft = self._open(index)
        draft.name = draft.name or name
        if len(draft.name) > _LONGEST_NAME:
            raise StreamError(f"A tool call's name is longer than {_LONGEST_NAME} characters.")
        if call_id and not draft.id:
            draft.id = call_id
            self.size += len(call_id)
        if call_id == draft.id:
            self._by_id[call_id] = draft
        if index is not None:
            self._by_index[index] = draft
        return draft

    def _candidate(self, index: Any, call_id: str, name: str, piece: str) -> Draft | None:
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

    def _starts_anew(self, draft: Draft, call_id: str, piece: str) -> bool:
        """Whether an entry without a name opens a call, whose name is yet to come."""
        is_new_id = bool(call_id and draft.id) and call_id != draft.id
        return is_new_id and draft.arguments.is_closed() and piece.lstrip().startswith("{")

    def _after_name(self, draft: Draft, call_id: str, name: str, piece: str) -> Draft:
        """A second name is a repeat, the rest of the first, or the start of another call."""
        is_new_id = bool(call_id and draft.id) and call_id != draft.id
        if name != draft.name:
            longer = None if is_new_id else self._longer_name(draft, name)
            if longer is None:
                return self._open(draft.index)
            draft.name = longer
            return draft
        arguments = draft.arguments
        if _can_only_go_on(piece):
            return draft
        if is_new_id:
            opens = not piece or (arguments.is_closed() and not piece.isspace())
            return self._open(draft.index) if opens else draft
        if arguments.is_closed() and not arguments.is_placeholder() and not piece.isspace():
            return self._open(draft.index, echoes=draft.echoes or draft)
        return draft

    def _longer_name(self, draft: Draft, name: str) -> str | None:
        joined = draft.name + name
        if joined in self._tools:
            return joined
        if draft.arguments.size or (draft.name in self._tools and name in self._tools):
            return None
        return name if name.startswith(draft.name) else joined

    def _open(self, index: Any, echoes: Draft | None = None) -> Draft:
        if len(self.drafts) >= self._limits.calls:
            raise self._limits.passed("calls")
        self.drafts.append(Draft(len(self.drafts), index, self._limits, echoes))
        return self.drafts[-1]


def _can_only_go_on(piece: str) -> bool:
    """No arguments start so. After a closed object, it shows that the object was not all of them."""
    return piece.lstrip().startswith((",", ":", "}", "]"))
