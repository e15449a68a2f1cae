"""A history that a provider accepts: each call has one result directly behind it, and turns are in order.

Nothing here changes the messages that it is given, since a turn may send them several times.
"""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from toolwire.core.arguments.reading import REPLAY_KEY
from toolwire.core.conversation import (
    FEEDBACK_OPENING,
    Call,
    InvalidToolCall,
    Media,
    Message,
    Opaque,
    Part,
    Text,
    Thinking,
    ToolCall,
    text_message,
    to_json,
)
from toolwire.core.errors import UsageError
from toolwire.core.history.reading import read_entry
from toolwire.core.providers.description import FUNCTION, IdRule, Provider
from toolwire.core.providers.tools import legal_name

# Call ids: made up where a server gives none, and rewritten where a provider would refuse them.

_ALPHABET = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
_SHAPES = {
    "any": re.compile(r"[^\ud800-\udfff]+"),
    # OpenAI's length, and the characters that Anthropic's models take behind a gateway.
    "short": re.compile(r"[a-zA-Z0-9_-]{1,40}"),
    "nine": re.compile(r"[a-zA-Z0-9]{9}"),
}


def fresh_id() -> str:
    """Nine letters or digits, which every rule but Kimi's accepts."""
    return _nine(os.urandom(9))


class IdRewriter:
    """Gives a history's calls, taken in order, distinct ids that obey a rule.

    An id depends only on the calls before it, so a longer history starts as the shorter one did.
    """

    def __init__(self, rule: IdRule) -> None:
        self._shape = _SHAPES.get(rule)
        self._used: set[str] = set()

    def rewrite(self, call_id: str, name: str) -> str:
        if self._shape is None:
            call_id = f"functions.{name}:{len(self._used)}"
        else:
            while call_id in self._used or not self._shape.fullmatch(call_id):
                seed = f"{len(self._used)}:{call_id}".encode(errors="surrogatepass")
                call_id = _nine(hashlib.sha256(seed).digest())
        self._used.add(call_id)
        return call_id


def _nine(random: bytes) -> str:
    return "".join(_ALPHABET[byte % len(_ALPHABET)] for byte in random[:9])


NO_RESULT = "No result was recorded for this call: it was interrupted, and may or may not have run."
HISTORY_REPLACED = (
    "The history holds only tool results: ToolNode's output has replaced it, as happens when `messages` "
    "has no reducer. Declare `messages: Annotated[list, toolwire.add_messages]` in the state."
)
_SYSTEM_NOTE = "[System message]"
_ORPHAN_NOTE = "[The result of an earlier tool call, which is no longer shown]"
_REPLAYED_CHARS = 2000
_NO_CALLS: list[Call] = []
_NO_RESULTS: list[Message | None] = []
_SYSTEM_ROLES = ("system", "developer")

RepairKind = Literal[
    "unanswered_call",
    "invalid_call",
    "orphan_result",
    "late_result",
    "call_id",
    "system_message",
    "empty_turn",
    "role_order",
    "media",
    "content",
    "tool_name",
    "tool_schema",
    "server_tool",
    "setting",
]


@dataclass(frozen=True, slots=True)
class Repair:
    """One change that was made to a request on its way out.

    Attributes:
        kind: What was wrong.
        position: The message of the given history that it concerns. For "tool_name" and "tool_schema"
            it is the tool's place among the tools, and for "setting" it is 0.
        detail: What was done.
    """

    __module__ = "toolwire.history.repair"  # Its name in checkpoints: see stored_names.py.

    kind: RepairKind
    position: int
    detail: str


Report = Callable[[Repair], object]


def unreported(repair: Repair) -> None:
    """A `Report` that ignores each repair, for callers that set no `on_repair`."""


@dataclass(slots=True)
class _Exchange:
    """A message that is no result, with its calls, and their results in the same order."""

    message: Message
    calls: list[Call]
    results: list[Message | None]


def repair_history(
    messages: list[Message], provider: Provider, report: Report, names: Mapping[str, str] | None = None
) -> list[Message]:
    """The messages to send. They hold no invalid call, and no native data of another provider's.

    Args:
        names: The name under which each bound tool is declared, if the request's tools are known.
    """
    takes_legacy_calls = provider.api == "chat" and (
        provider.opaque_fields is None or "function_call" in provider.opaque_fields
    )
    if not takes_legacy_calls:
        messages = [_modernised(m) if m.provider_fields or m.role == "function" else m for m in messages]
    messages = [_portable(message, provider) if message.origin else message for message in messages]
    if provider.api != "messages":
        messages = [_with_documents_described(m, provider) if m.as_list else m for m in messages]
    if provider.text_parts != "anywhere":
        has_parts = provider.text_parts == "nowhere"  # A cache mark makes a list of one text too.
        messages = [_as_taken(m, provider, report) if m.as_list or has_parts else m for m in messages]
    exchanges = [each for each in _paired(messages, report) if each.calls or _has_content(each, report)]
    if provider.system_rule != "anywhere":
        exchanges = _with_system_placed(exchanges, provider, report)
    if not provider.media_in_results or provider.media_kinds is not None:
        exchanges = _with_media_placed(exchanges, provider, report)
    if not provider.user_after_tool:
        exchanges = _bridged(exchanges, report)
    if provider.alternating_roles:
        exchanges = _alternating(exchanges, report)
    ids, sent = IdRewriter(provider.id_rule), []
    for exchange in exchanges:
        if exchange.calls:
            sent += _answered(exchange, provider, ids, names, report)
        else:
            sent.append(exchange.message)
    return sent


def joined(messages: list[Message]) -> Message:
    """Several messages of one role as one."""
    first = messages[0]
    if len(messages) == 1:
        return first
    parts = [part for message in messages for part in message.parts]
    fields = {name: value for message in messages for name, value in message.provider_fields.items()}
    texts = [part for part in parts if isinstance(part, Text)]
    if any(message.as_list for message in messages) or any(part.fields or part.native for part in texts):
        return replace(first, parts=parts, as_list=first.role != "assistant", provider_fields=fields)
    text: list[Part] = [Text("\n\n".join(part.text for part in texts))] if texts else []
    thinking: list[Part] = [part for part in parts if isinstance(part, Thinking)]
    others = [part for part in parts if not isinstance(part, (Text, Thinking))]
    return replace(first, parts=thinking + text + others, provider_fields=fields)


def with_instruction(messages: list[Message], text: str) -> list[Message]:
    """Append `text` to the leading system message, or add one.

    There it keeps its position through a tool loop, so the server's prompt cache keeps hitting.
    """
    system = messages[:1] if messages and messages[0].role in _SYSTEM_ROLES else []
    return [joined([*system, text_message("system", text)]), *messages[len(system) :]]


def _modernised(message: Message) -> Message:
    """A legacy `function_call` as a call, and a `function` message as a result. They pair by order."""
    if message.role == "function":
        return replace(message, role="tool", call_id="")
    fields = dict(message.provider_fields)
    call = fields.pop("function_call", None)
    is_only_call = isinstance(call, Mapping) and message.role == "assistant" and not message.calls
    added = [read_entry({"function": call})] if is_only_call else []
    return replace(message, parts=[*message.parts, *added], provider_fields=fields)


def _portable(message: Message, provider: Provider) -> Message:
    """The message without signatures and server-side items, unless they go back to their writer."""
    assert message.origin
    api, writer = message.origin
    # The user's function speaks whatever protocol it answers in.
    if provider.name == writer == FUNCTION or (
        api == provider.api and writer in ("", FUNCTION, provider.name)
    ):
        return message
    return unsigned(message)


def unsigned(message: Message) -> Message:
    if message.origin is None:
        return message
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, (Text, Thinking)):
            parts.append(replace(part, native=None))
        elif isinstance(part, Media):
            parts.append(part)
        elif not isinstance(part, Opaque):
            parts.append(replace(part, provider_fields={}))
    return replace(message, parts=parts, origin=None)


def _with_documents_described(message: Message, provider: Provider) -> Message:
    """Put a document's title and context before it as text. Only Anthropic's Messages has fields for them."""
    parts: list[Part] = []
    for part in message.parts:
        details = part.details if isinstance(part, Media) else {}
        if "citations" in details:
            raise UsageError(
                f"Message {message.position} asks for citations of a document, which the {provider.api} "
                "protocol cannot give. Leave `citations` out, or use a model that speaks Messages."
            )
        title = details.get("title") if details.get("title") != details.get("filename") else None
        if described := "\n".join(map(str, filter(None, (title, details.get("context"))))):
            parts.append(Text(described))
        parts.append(part)
    return message if len(parts) == len(message.parts) else replace(message, parts=parts)


def _as_taken(message: Message, provider: Provider, report: Report) -> Message:
    if (flat := _flattened(message, provider)).as_list != message.as_list and len(message.parts) > 1:
        report(Repair("content", message.position, "its parts are joined into one text"))
    return flat


def _flattened(message: Message, provider: Provider) -> Message:
    """The message with its parts as one text, unless the provider takes them or they are more than text."""
    if provider.text_parts in ("anywhere", message.role):
        return message
    parts = message.parts
    if provider.text_parts == "nowhere":
        parts = [replace(part, fields=None) if type(part) is Text and part.fields else part for part in parts]
    if message.role == "tool":  # Only Messages has blocks of its own in a result.
        parts = [Text(to_json(part.value)) if isinstance(part, Opaque) else part for part in parts]
    texts = [
        part.text for part in parts if isinstance(part, Text) and "cache_control" not in (part.fields or ())
    ]
    if len(texts) < len(parts) or not message.as_list:
        return message if parts == message.parts else replace(message, parts=parts)
    return replace(message, parts=[Text("\n".join(texts))], as_list=False)


def _paired(messages: list[Message], report: Report) -> list[_Exchange]:
    exchanges: list[_Exchange] = []
    # Servers reuse ids from turn to turn, so a result answers the latest turn that waits for its id.
    waiting: dict[str, list[tuple[_Exchange, int]]] = {}
    orphans: list[Message] = []
    for message in messages:
        if message.role != "tool":
            if orphans:
                is_user = message.role == "user"
                exchanges.append(_alone(_as_user_turn(orphans, message if is_user else None)))
                orphans = []
                if is_user:
                    continue
            parts = message.parts
            is_text = message.role != "assistant" or (len(parts) == 1 and type(parts[0]) is Text)
            if is_text or not (calls := message.calls):
                exchanges.append(_Exchange(message, _NO_CALLS, _NO_RESULTS))
                continue
            exchange = _Exchange(message, calls, [None] * len(calls))
            exchanges.append(exchange)
            for slot in range(len(calls) - 1, -1, -1):  # Backwards, since `pop` takes from the end.
                waiting.setdefault(calls[slot].id, []).append((exchange, slot))
        elif slots := waiting.get(message.call_id):
            exchange, slot = slots.pop()
            exchange.results[slot] = message
            if exchange is not exchanges[-1]:
                report(Repair("late_result", message.position, f"moved up behind call {message.call_id!r}"))
        else:
            orphans.append(message)
            detail = f"sent as a user's turn: no call {message.call_id!r} waits for it"
            report(Repair("orphan_result", message.position, detail))
    return [*exchanges, _alone(_as_user_turn(orphans, None))] if orphans else exchanges


def _as_user_turn(orphans: list[Message], following: Message | None) -> Message:
    """Tool results whose calls are missing, as a user message.

    Trimming a history can leave such results, and most servers refuse them.
    """
    note = text_message("user", _ORPHAN_NOTE, position=orphans[0].position)
    noted = [message for orphan in orphans for message in (note, replace(orphan, provider_fields={}))]
    return joined([*noted, text_message("user", "[End of the result]"), following] if following else noted)


def _has_content(exchange: _Exchange, report: Report) -> bool:
    message = exchange.message
    if message.role != "assistant" or "function_call" in message.provider_fields:
        return True
    for part in message.parts:
        if type(part) is not Thinking:
            return True
    if refusal := message.provider_fields.get("refusal"):
        exchange.message = replace(message, parts=[*message.parts, Text(str(refusal))])
        return True
    report(Repair("empty_turn", message.position, "dropped: it has neither content nor calls"))
    return False


def _alone(message: Message) -> _Exchange:
    return _Exchange(message, _NO_CALLS, _NO_RESULTS)


def _with_system_placed(exchanges: list[_Exchange], provider: Provider, report: Report) -> list[_Exchange]:
    """Put system messages where the provider's `system_rule` allows them.

    One in the middle of the history is not moved to the start, which would invalidate the prompt cache.
    """
    roles = [exchange.message.role for exchange in exchanges]
    first_reply = roles.index("assistant") if "assistant" in roles else len(roles)
    leading: list[Message] = []
    placed: list[_Exchange] = []
    for at, exchange in enumerate(exchanges):
        if roles[at] not in _SYSTEM_ROLES:
            placed.append(exchange)
            continue
        message = exchange.message
        follows_user = bool(placed and (placed[-1].calls or placed[-1].message.role == "user"))
        if provider.system_rule == "after_user" and follows_user and roles[at + 1 : at + 2] != ["user"]:
            placed.append(exchange)
        elif at < first_reply:
            leading.append(message)
            if at:
                report(
                    Repair("system_message", message.position, "moved into the one leading system message")
                )
        else:
            note = joined([text_message("user", _SYSTEM_NOTE, position=message.position), message])
            placed.append(_alone(note))
            report(Repair("system_message", message.position, "sent in its place, as a user's turn"))
    return [_alone(joined(leading)), *placed] if leading else placed


def _with_media_placed(exchanges: list[_Exchange], provider: Provider, report: Report) -> list[_Exchange]:
    """Results' media move to one user turn behind the results, or give way to a note."""
    placed = []
    for exchange in exchanges:
        placed.append(exchange)
        moved: list[Part] = []
        for slot, result in enumerate(exchange.results):
            if result and result.as_list:
                tool = exchange.calls[slot].name
                exchange.results[slot] = _without_media(result, tool, provider, moved, report)
        if moved:
            placed.append(_alone(Message("user", moved, as_list=True, position=exchange.message.position)))
    return placed


def _without_media(
    result: Message, tool: str, provider: Provider, moved: list[Part], report: Report
) -> Message:
    kept = list(result.parts)
    for at, part in enumerate(kept):
        if not isinstance(part, Media):
            continue
        if provider.media_kinds is not None and part.kind not in provider.media_kinds:
            kept[at] = Text(f"[The result holds a part of type {part.kind}, which this model cannot read.]")
            report(Repair("media", result.position, f"{part.kind} replaced by a note"))
        elif not provider.media_in_results:
            kept[at] = Text(f"[The {part.kind} of this result is in the next user message.]")
            moved += [Text(f"The {part.kind} that the tool {tool} returned:"), part]
            report(Repair("media", result.position, f"{part.kind} moved to a user turn behind the results"))
    return _flattened(replace(result, parts=kept), provider)


def _bridged(exchanges: list[_Exchange], report: Report) -> list[_Exchange]:
    bridged: list[_Exchange] = []
    for exchange in exchanges:
        message = exchange.message
        if message.role == "user" and bridged and bridged[-1].calls:
            report(Repair("role_order", message.position, "put an assistant turn between a result and this"))
            bridged.append(_alone(text_message("assistant", "Done.", position=message.position)))
        bridged.append(exchange)
    return bridged


def _alternating(exchanges: list[_Exchange], report: Report) -> list[_Exchange]:
    runs: list[list[_Exchange]] = []
    for exchange in exchanges:
        # A turn with calls is followed by its results, so it ends a run.
        if runs and runs[-1][-1].message.role == exchange.message.role and not runs[-1][-1].calls:
            report(Repair("role_order", exchange.message.position, "merged into the turn before it"))
            runs[-1].append(exchange)
        else:
            runs.append([exchange])
    return [replace(run[-1], message=joined([exchange.message for exchange in run])) for run in runs]


def _answered(
    exchange: _Exchange, provider: Provider, ids: IdRewriter, names: Mapping[str, str] | None, report: Report
) -> list[Message]:
    """A turn with calls as it goes out, and its results."""
    message, results = exchange.message, []
    changed: dict[int, ToolCall] = {}
    for call, given in zip(exchange.calls, exchange.results, strict=True):
        name = names.get(call.name) if names else None
        if name is None:  # Strict servers check old names too, and a model can make up any.
            is_checked = names is not None or provider.strict_names or isinstance(call, InvalidToolCall)
            name = legal_name(call.name) if is_checked else call.name
        call_id = ids.rewrite(call.id, name)
        result = _result_for(call, given, message.position, report)
        if call_id != call.id:
            report(Repair("call_id", message.position, f"{call.id!r} rewritten as {call_id!r}"))
        results.append(result if result.call_id == call_id else replace(result, call_id=call_id))
        if isinstance(call, InvalidToolCall):
            args = {REPLAY_KEY: call.raw[:_REPLAYED_CHARS]}
            changed[id(call)] = ToolCall(call_id, name, args, (), call.provider_fields)
        elif (call_id, name) != (call.id, call.name):
            changed[id(call)] = replace(call, id=call_id, name=name)
    if changed:
        new_ids = {call.id: changed[id(call)].id for call in reversed(exchange.calls) if id(call) in changed}
        parts = [changed.get(id(part), part) for part in message.parts]
        message = replace(message, parts=parts, provider_fields=_with_ids(message, new_ids))
    return [message, *results]


def _with_ids(message: Message, new_ids: Mapping[str, str]) -> dict[str, object]:
    """The provider's fields with the new call ids. OpenRouter's `reasoning_details` refer to calls by id."""
    details = message.provider_fields.get("reasoning_details")
    if not isinstance(details, list):
        return message.provider_fields
    renamed = [
        {**item, "id": new_ids[item["id"]]}
        if isinstance(item, dict) and str(item.get("id")) in new_ids
        else item
        for item in details
    ]
    return {**message.provider_fields, "reasoning_details": renamed}


def _result_for(call: Call, result: Message | None, position: int, report: Report) -> Message:
    """The result that goes out for a call. An invalid call's result always holds the reason."""
    if isinstance(call, InvalidToolCall):
        report(Repair("invalid_call", position, f"call {call.id!r} replayed as valid JSON, with its reason"))
        feedback = text_message("tool", call.feedback, is_error=True)
        if result is None:
            return feedback
        if FEEDBACK_OPENING not in result.text and call.reason not in result.text:
            return replace(joined([result, feedback]), is_error=True)
    if result is None:
        report(Repair("unanswered_call", position, f"call {call.id!r} answered as interrupted"))
        return text_message("tool", NO_RESULT, is_error=True)
    return result


# The turns that a provider needs at the start and at the end of a history.

_GO_ON = "Go on."


def with_ends(messages: list[Message], provider: Provider, report: Report) -> list[Message]:
    if provider.user_rule != "optional":
        roles = [message.role for message in messages]
        start = next((at for at, role in enumerate(roles) if role not in ("system", "developer")), len(roles))
        if "user" not in (roles[start : start + 1] if provider.user_rule == "first" else roles):
            report(Repair("role_order", 0, "put a user turn at the start, since the model needs one"))
            messages = [*messages[:start], text_message("user", _GO_ON), *messages[start:]]
    if (
        provider.assistant_last
        or not messages
        or messages[-1].role != "assistant"
        or _is_paused(messages[-1])
    ):
        return messages
    report(Repair("role_order", messages[-1].position, "put a user turn behind it, since it came last"))
    return [*messages, text_message("user", _GO_ON)]


def _is_paused(reply: Message) -> bool:
    """Whether the server paused this turn to run its own tools, and so needs it back unchanged.

    A turn from a gateway's client has no finish reason, so a last part that is `Opaque` counts too.
    """
    return reply.finish_reason == "pause_turn" or bool(reply.parts and isinstance(reply.parts[-1], Opaque))
