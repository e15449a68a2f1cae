"""Ready-made middleware, for toolwire's agents and for LangChain's own."""

from toolwire.middleware.audit import Audit
from toolwire.middleware.cache import ResponseCache
from toolwire.middleware.guard import WordGuard
from toolwire.middleware.invalid_calls import AnswerInvalidCalls
from toolwire.middleware.quota import MessageQuota
from toolwire.middleware.reask import Reask
from toolwire.middleware.shortcut import Shortcut

__all__ = ["AnswerInvalidCalls", "Audit", "MessageQuota", "Reask", "ResponseCache", "Shortcut", "WordGuard"]
