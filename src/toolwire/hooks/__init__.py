"""LangChain's agent middleware, checked and traced, in `create_agent` or in a graph of your own."""

from toolwire.hooks.agent import create_agent
from toolwire.hooks.checks import HookWarning
from toolwire.hooks.graph import Hooks
from toolwire.hooks.long_thread import LongThreadState
from toolwire.hooks.plan import pausing
from toolwire.hooks.thread_lock import ThreadBusyError, ThreadLock
from toolwire.hooks.trace import HookRun, Trace

__all__ = [
    "HookRun",
    "HookWarning",
    "Hooks",
    "LongThreadState",
    "ThreadBusyError",
    "ThreadLock",
    "Trace",
    "create_agent",
    "pausing",
]
