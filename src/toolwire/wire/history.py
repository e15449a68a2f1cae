"""Any history, as dicts that a provider accepts."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from toolwire.errors import HistoryError
from toolwire.wire.calls import REPLAY_KEY, Call, InvalidToolCall, to_json
from toolwire.wire.catalog import UNKNOWN
from toolwire.wire.content import with_thinking_part
from toolwire.wire.ids import IdRewriter
from toolwire.wire.messages import Message, as_history, modernise, read_message
from toolwire.wire.pairing import Exchange, Repair, Report, answer, pair
from toolwire.wire.providers import Provider
from toolwire.wire.turns import arrange

_REPLAYED_CHARS = 2000
_TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NOT_IN_TOOL_NAMES = re.compile(r"[^a-zA-Z0-9_-]")


def to_openai(
    messages: Any,
    provider: str | Provider | None = None,
    *,
    on_repair: Callable[[Repair], object] | None = None,
) -> list[dict[str, Any]]:
    """Dicts fit to send, from any mix of dicts, tuples and messages. The input is not changed.

    What a provider would refuse is repaired, the same way every time: each call gets one result
    directly behind it, ids are made distinct and well-shaped, and an invalid call is replayed
    as valid JSON and answered with its reason.

    Args:
        messages: The history.
        provider: Whose rules to follow. Without one, reasoning and other fields go back as they came.
        on_repair: Called with each `Repair`.

    Raises:
        HistoryError: A message cannot be read.
    """
    rules = Provider.named(provider) if isinstance(provider, str) else provider or UNKNOWN
    report = on_repair or _ignore
    history = [read_message(message, position) for position, message in enumerate(as_history(messages))]
    if rules.opaque_fields is not None and "function_call" not in rules.opaque_fields:
        for message in history:
            modernise(message)
    writer = _Writer(rules, report)
    for exchange in arrange(pair(history, report), rules, report):
        writer.write(exchange)
    return writer.written


def _ignore(repair: Repair) -> None:
    """Nobody asked to see the repairs."""


class _Writer:
    def __init__(self, provider: Provider, report: Report) -> None:
        self._provider = provider
        self._report = report
        self._ids = IdRewriter(provider.id_rule)
        self.written: list[dict[str, Any]] = []

    def write(self, exchange: Exchange) -> None:
        message = exchange.message
        role = "system" if message.role == "developer" and not self._provider.developer_role else message.role
        turn = {**self._accepted(message.provider_fields), "role": role, "content": message.content}
        if message.name:
            turn["name"] = message.name
        self.written.append(turn)
        if message.calls:
            turn["content"] = message.content or self._provider.empty_content
            turn["tool_calls"] = [self._call(exchange, slot) for slot in range(len(message.calls))]
            self._sign(turn["tool_calls"][0])
        if role == "assistant":
            self._add_reasoning(turn, message)

    def _call(self, exchange: Exchange, slot: int) -> dict[str, Any]:
        """One entry of `tool_calls`; its result is written behind the turn."""
        call, position = exchange.message.calls[slot], exchange.position
        name = call.name
        # Strict servers check old names too, and a model can make up any.
        is_checked = isinstance(call, InvalidToolCall) or self._provider.id_rule in ("short", "nine")
        if is_checked and not _TOOL_NAME.fullmatch(name):
            name = _NOT_IN_TOOL_NAMES.sub("_", name[:64]) or "unnamed"
        call_id = self._ids.rewrite(call.id, name)
        if call_id != call.id:
            self._report(Repair("call_id", position, f"{call.id!r} rewritten as {call_id!r}"))
        result = answer(call, exchange.results[slot], position, self._report)
        self.written.append(
            {
                **self._accepted(result.provider_fields),
                "role": "tool",
                "tool_call_id": call_id,
                "content": result.content,
            }
        )
        function = {"name": name, "arguments": exchange.message.texts.get(slot) or _arguments(call, position)}
        return {
            **self._accepted(call.provider_fields),
            "id": call_id,
            "type": "function",
            "function": function,
        }

    def _sign(self, first_call: dict[str, Any]) -> None:
        if filler := self._provider.signature_filler:
            first_call.setdefault("extra_content", {"google": {"thought_signature": filler}})

    def _add_reasoning(self, turn: dict[str, Any], message: Message) -> None:
        field = self._provider.reasoning_field
        if field == "as_received":
            field = message.reasoning_field
        reasoning = message.reasoning or (self._provider.reasoning_filler if message.calls else None)
        if field is None or reasoning is None:
            return
        if field != "content":
            turn.setdefault(field, reasoning)
        elif message.reasoning_field == "content":  # Models that do not think refuse the part.
            turn["content"] = with_thinking_part(reasoning, message.content)

    def _accepted(self, fields: Mapping[str, Any]) -> Mapping[str, Any]:
        accepted = self._provider.opaque_fields
        if accepted is None or not fields:
            return fields
        return {name: value for name, value in fields.items() if name in accepted}


def _arguments(call: Call, position: int) -> str:
    if isinstance(call, InvalidToolCall):
        return to_json({REPLAY_KEY: call.raw[:_REPLAYED_CHARS]})
    try:
        return to_json(call.args)
    except (TypeError, ValueError, RecursionError) as error:
        raise HistoryError(f"Message {position}: a call's arguments are not JSON ({error}).") from error
