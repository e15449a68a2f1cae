"""Shortens oversized tool results in the request to the model."""

import json
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import ToolMessage

from toolwire.core.errors import UsageError
from toolwire.middleware.steps import ModelWrapper, Steps

# Half of an image or a file is of no use, and its size in characters says little about its tokens.
_MEDIA = ("image", "image_url", "audio", "input_audio", "video", "file", "document")


class ResultLimit(ModelWrapper):
    """Shows the model only the start and the end of a long tool result, and says how much is missing.

    The thread keeps the whole result. Every result of the history is checked, so this also rescues a
    thread that holds an oversized one already.

    Args:
        max_chars: How many characters of one result the model sees.
    """

    def __init__(self, max_chars: int = 30_000) -> None:
        if max_chars < 1:
            raise UsageError(f"max_chars has to be at least 1, not {max_chars}.")
        self.max_chars = max_chars

    def _around_model(self, request: ModelRequest[Any]) -> Steps[ModelResponse[Any]]:
        messages = [
            shortened(message, self.max_chars) if isinstance(message, ToolMessage) else message
            for message in request.messages
        ]
        response: ModelResponse[Any] = yield request.override(messages=messages)
        return response


def shortened(result: ToolMessage, max_chars: int) -> ToolMessage:
    """The result with its middle replaced by a notice, if its text is longer than `max_chars`."""
    blocks = [result.content] if isinstance(result.content, str) else result.content
    texts = [_text_of(block) for block in blocks]
    total = sum(map(len, texts))
    if total <= max_chars:
        return result
    gap_start, gap_end = (max_chars + 1) // 2, total - max_chars // 2
    notice = (
        f"\n\n[{gap_end - gap_start:,} of this result's {total:,} characters are left out here. "
        "To see them, ask for a smaller part.]\n\n"
    )
    kept: list[Any] = []
    end = 0
    for block, text in zip(blocks, texts, strict=True):
        start, end = end, end + len(text)
        if not text or end <= gap_start or start >= gap_end:
            kept.append(block)
            continue
        head = text[: gap_start - start] + notice if start <= gap_start else ""
        if rest := head + text[gap_end - start :]:
            kept.append(_with_text(block, rest))
    return result.model_copy(update={"content": kept[0] if isinstance(result.content, str) else kept})


def _text_of(block: str | dict[str, Any]) -> str:
    if isinstance(block, str):
        return block
    if block.get("type") in _MEDIA:
        return ""
    text = block.get("text")
    return text if isinstance(text, str) else json.dumps(block, ensure_ascii=False, default=str)


def _with_text(block: str | dict[str, Any], text: str) -> str | dict[str, Any]:
    if isinstance(block, str):
        return text
    return block | {"text": text} if isinstance(block.get("text"), str) else {"type": "text", "text": text}
