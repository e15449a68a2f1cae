"""A reply's `content_blocks`, in LangChain's standard form.

A reply's content is plain text. Its citations, its pictures and the items of a server's own tools are kept in
its notes, as the server wrote them, and are translated here when someone reads `content_blocks`.
"""

from typing import Any

from langchain_core.messages import AIMessage
from langchain_core.messages.block_translators import register_translator

from toolwire.core.conversation import Json, Message, Opaque, Part, Text, Thinking, ToolCall
from toolwire.core.history.content import NOTES
from toolwire.core.history.reading import read_message

MODEL_PROVIDER = "toolwire"
"""The `model_provider` of each reply, by which LangChain finds this module's translator."""
# Whose translator reads each protocol's blocks.
_TRANSLATORS = {"messages": "anthropic", "responses": "openai"}


def content_blocks(message: AIMessage) -> list[Any]:
    reply = read_message(message) if NOTES in message.additional_kwargs else None
    if reply is None or not _has_more_than_text(reply):
        raise NotImplementedError  # By this, LangChain falls back on its own reading.
    provider = _TRANSLATORS.get(reply.origin.api if reply.origin else "", "openai")
    blocks = [block for part in reply.parts for block in _blocks_of(part, provider)]
    texts = [block for block in blocks if block["type"] == "text"]
    if texts and (cited := reply.provider_fields.get("annotations")):  # Those of chat completions.
        flat = [{"type": note.get("type"), **note.get("url_citation", note)} for note in cited]
        texts[-1].update(
            _translated({"type": "text", "text": texts[-1]["text"], "annotations": flat}, "openai")[0]
        )
    if refusal := reply.provider_fields.get("refusal"):
        blocks.append({"type": "refusal", "refusal": refusal})
    return [*blocks, *AIMessage(reply.provider_fields.get("images", [])).content_blocks]


def _has_more_than_text(reply: Message) -> bool:
    if reply.provider_fields.get("annotations") or reply.provider_fields.get("images"):
        return True
    return any(isinstance(part, Opaque) or _citations(part) for part in reply.parts)


def _citations(part: Part) -> Json:
    native = part.native or {} if isinstance(part, Text) else {}
    return {key: native[key] for key in ("citations", "annotations") if native.get(key)}


def _blocks_of(part: Part, provider: str) -> list[Any]:
    if isinstance(part, Text):
        return _translated({"type": "text", "text": part.text, **_citations(part)}, provider)
    if isinstance(part, Opaque):
        return _translated(part.value, provider)
    if isinstance(part, Thinking) and part.text:
        return [{"type": "reasoning", "reasoning": part.text}]
    if isinstance(part, ToolCall):
        return [{"type": "tool_call", "id": part.id, "name": part.name, "args": part.args}]
    return []


def _translated(block: Json, provider: str) -> list[Any]:
    return AIMessage([block], response_metadata={"model_provider": provider}).content_blocks


register_translator(MODEL_PROVIDER, content_blocks, content_blocks)
