"""A full context, in the words on which Claude Code acts. Codex reads only the code."""

import re

OVERFLOW_CODE = "context_length_exceeded"

_COMPACT = "prompt is too long"
_LOWER_CAP = "input length and `max_tokens` exceed context limit"
# With less room than this Claude Code gives up, where it should compact.
_LEAST_ROOM = 4096
_NUMBER = r"(\d[\d,]{0,12})"
_LIMIT = re.compile(
    rf"(?:context (?:length|size|window|limit)|max_model_len|must be <=|tokens allowed|prompt length is)"
    rf"(?: is| of)?[ (=:]*{_NUMBER}",
    re.IGNORECASE,
)
# vLLM, SGLang, OpenAI, TGI, OpenRouter, llama-server and Gemini.
_INPUT = re.compile(
    rf"{_NUMBER} (?:tokens from the input|in the messages|in your prompt|input tokens|`inputs`|of \w+ input)"
    rf"|(?:input|request|token count) \({_NUMBER}|messages resulted in {_NUMBER}"
)


def worded(complaint: str, cap: object, estimate: int) -> str:
    """Ask for a lower cap if the prompt leaves room for a reply, and else for a shorter prompt.

    Args:
        cap: The client's cap on output tokens.
        estimate: The prompt's tokens, for a server that gives none or only a lower bound.
    """
    limit = _LIMIT.search(complaint)
    if _COMPACT in complaint or _LOWER_CAP in complaint:
        return complaint
    if not limit:
        return f"{_COMPACT}: {complaint}"
    most = _whole(limit[1])
    stated = sum(_whole("".join(found)) for found in _INPUT.findall(complaint))
    read = max(stated, estimate) if not stated or "at least" in complaint else stated
    if isinstance(cap, int) and read + _LEAST_ROOM <= most < read + cap:
        return f"{_LOWER_CAP}: {read} + {cap} > {most}. The server said: {complaint}"
    sizes = f"{read} tokens > {most} maximum. The server said: " if read > most else ""
    return f"{_COMPACT}: {sizes}{complaint}"


def _whole(number: str) -> int:
    return int(number.replace(",", ""))
