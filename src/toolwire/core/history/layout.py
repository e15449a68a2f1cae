"""How a stored message keeps the order of its parts.

A stored message has flat fields (text, reasoning, calls), which middleware may edit. Its *layout* says how
they were interleaved, and holds what the server wants back:

    {"type": "text", "length": 12, "native": {...}}      the next 12 characters of the text
    {"type": "thinking", "length": 80, "native": {...}}  the same for the reasoning
    {"type": "call", "id": "c1"}
    {"type": "opaque", "native": {...}}
"""

from collections.abc import Iterator

from toolwire.core.conversation import (
    Call,
    InvalidToolCall,
    Json,
    Message,
    Opaque,
    Part,
    Text,
    Thinking,
    ToolCall,
)

NOTES = "toolwire"
"""The key under which a dict or `additional_kwargs` keeps what it has no field for."""
_RANKS: dict[type, int] = {Thinking: 0, Text: 1, InvalidToolCall: 3}


def with_thinking_part(reasoning: str, content: str | list[Json]) -> list[Json]:
    """Content with its reasoning in front, as Mistral writes it."""
    rest = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    return [{"type": "thinking", "thinking": [{"type": "text", "text": reasoning}]}, *rest]


def layout_notes(message: Message) -> Json:
    """The layout and the origin, unless the flat fields say all: reasoning, text, calls, invalid calls."""
    ranks = [_RANKS.get(type(part), 2) for part in message.parts]
    is_usual = ranks == sorted(ranks) and ranks.count(0) < 2 and ranks.count(1) < 2
    if message.origin is None:
        return {} if is_usual else {"layout": layout_of(message.parts)}
    return {"layout": layout_of(message.parts), "origin": list(message.origin)}


def layout_of(parts: list[Part]) -> list[Json]:
    layout: list[Json] = []
    for part in parts:
        if isinstance(part, (Text, Thinking)):
            kind = "text" if isinstance(part, Text) else "thinking"
            native = {"native": part.native} if part.native else {}
            layout.append({"type": kind, "length": len(part.text), **native})
        elif isinstance(part, Opaque):
            layout.append({"type": "opaque", "native": part.value})
        elif isinstance(part, (ToolCall, InvalidToolCall)):
            layout.append({"type": "call", "id": part.id})
    return layout


def parts_in_order(layout: list[Json], text: str, reasoning: str, calls: list[Call]) -> list[Part]:
    """The flat fields as parts. They win over the layout: a redacted text or a removed call stays so."""
    kinds = {entry["type"] for entry in layout}
    texts, thoughts = _slices(layout, "text", text), _slices(layout, "thinking", reasoning)
    unplaced = {call.id: call for call in reversed(calls)}
    parts: list[Part] = [Thinking(reasoning)] if reasoning and "thinking" not in kinds else []
    for entry in layout:
        if entry["type"] == "thinking":
            parts.append(Thinking(next(thoughts), entry.get("native")))
        elif entry["type"] == "opaque":
            parts.append(Opaque(entry["native"]))
        elif entry["type"] == "text":
            if piece := next(texts):
                parts.append(Text(piece, None, entry.get("native")))
        elif call := unplaced.pop(entry["id"], None):
            parts.append(call)
    if text and "text" not in kinds:
        before_calls = (at for at, part in enumerate(parts) if isinstance(part, (ToolCall, InvalidToolCall)))
        parts.insert(next(before_calls, len(parts)), Text(text))
    placed = set(map(id, parts))
    return parts + [call for call in calls if id(call) not in placed]


def _slices(layout: list[Json], kind: str, whole: str) -> Iterator[str]:
    lengths = [entry["length"] for entry in layout if entry["type"] == kind]
    if sum(lengths) != len(whole):  # It was edited, so all of it goes where it began.
        lengths = [len(whole), *[0] * len(lengths)]
    start = 0
    for length in lengths:
        yield whole[start : start + length]
        start += length
