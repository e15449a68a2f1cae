"""Ready-made middleware, for toolwire's agents and for LangChain's own."""

from toolwire.middleware.audit import Audit
from toolwire.middleware.cache import ResponseCache
from toolwire.middleware.guard import WordGuard
from toolwire.middleware.invalid_calls import AnswerInvalidCalls
from toolwire.middleware.loop_guard import LoopGuard, ToolLoopError
from toolwire.middleware.quota import MessageQuota
from toolwire.middleware.reask import Reask
from toolwire.middleware.result_limit import ResultLimit
from toolwire.middleware.shortcut import Shortcut
from toolwire.middleware.tool_rules import ToolRules

__all__ = [
    "AnswerInvalidCalls",
    "Audit",
    "LoopGuard",
    "MessageQuota",
    "Reask",
    "ResponseCache",
    "ResultLimit",
    "Shortcut",
    "ToolLoopError",
    "ToolRules",
    "WordGuard",
]
