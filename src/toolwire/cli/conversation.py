"""An agent on one stored thread, for `chat` and `run`."""

import asyncio
import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from langchain.agents.middleware import ToolErrorMiddleware, ToolSearchMiddleware
from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool
from langgraph.types import Interrupt

from toolwire.cli.approval import approvers_in, waiting_calls, with_approval
from toolwire.cli.context import context_size, fitting_middleware
from toolwire.cli.database import Database, PruningSaver
from toolwire.cli.loading import load_middleware, load_tools
from toolwire.cli.options import AgentChoice
from toolwire.cli.storage import StoredThread, ThreadSettings, read_thread
from toolwire.cli.terminal import missing_extra
from toolwire.cli.transcript import Transcript
from toolwire.core.errors import UsageError
from toolwire.hooks import Trace, create_agent
from toolwire.middleware import ResultLimit
from toolwire.middleware.messages import since_user_spoke

_STILL_RUNNING = "Waiting for a tool that is still running. Ctrl+C leaves at once."


class Conversation:
    """Turns run on an event loop, where Ctrl+C cancels them cleanly; prompts happen between turns."""

    def __init__(
        self,
        thread: str,
        choice: AgentChoice,
        transcript: Transcript,
        runner: asyncio.Runner,
        saver: PruningSaver,
        mcp_tools: list[BaseTool],
    ) -> None:
        self.thread = thread
        self.trace = Trace()
        self._choice = choice
        self._transcript = transcript
        self._runner = runner
        self._saver = saver
        self.messages: list[BaseMessage] = []
        self.pauses: list[Interrupt] = []
        self.settings = ThreadSettings()
        self.tools: list[BaseTool] = []
        if stored := self._reread():
            self.settings = stored.settings
        # The messages after the user's last one. Summarization may drop them from the thread.
        self.turn = since_user_spoke(self.messages)
        self._agent = self._build_agent(mcp_tools)

    def send(self, input: Any) -> None:
        """Run until the agent answers or pauses. `input` is the user's text or a resuming `Command`."""
        self.trace = Trace()
        self._transcript.mark_as_shown(self.messages)
        config: Any = {"configurable": {"thread_id": self.thread}, "metadata": self.settings.as_metadata()}
        if self._choice.trace:
            config["callbacks"] = [self.trace]
        try:
            asked = {"messages": [("user", input)]} if isinstance(input, str) else input
            held = self._runner.run(self._transcript.follow(self._agent, asked, config))
            earlier = {message.id for message in self.messages}
            added = [message for message in held if message.id not in earlier]
            self.turn = added if isinstance(input, str) else [*self.turn, *added]
        finally:
            self._reread()
            if self._choice.trace:
                self._transcript.console.print(self.trace)

    def _reread(self) -> StoredThread | None:
        if stored := self._runner.run(read_thread(self._saver, self.thread)):
            self.messages, self.pauses = stored.messages, stored.pauses
        return stored

    def _build_agent(self, mcp_tools: list[BaseTool]) -> Any:
        choice = self._choice
        tools, middleware = load_tools(choice.tools), load_middleware(choice.middleware)
        middleware_tools = [tool for item in middleware for tool in getattr(item, "tools", ())]
        if clashes := {tool.name for tool in mcp_tools} & {tool.name for tool in (*tools, *middleware_tools)}:
            raise UsageError(f"An MCP server has a tool named {min(clashes)!r} too. Rename your own tool.")
        tools += mcp_tools
        self.tools = [*tools, *middleware_tools]
        waiting = [call["name"] for call in waiting_calls(self.pauses)]
        if missing := set(waiting) - {tool.name for tool in self.tools}:
            raise UsageError(
                f"Thread {self.thread} waits to run {min(missing)!r}: load that tool with --tools or --mcp."
            )
        self.settings = self.settings.changed_by(choice, self.tools)
        watched = [tool.name for tool in self.tools if self.settings.needs_approval(tool)]
        # What the user's middleware asks about, or an older thread waits for, needs approval from now on.
        named = [*waiting, *(name for approver in approvers_in(middleware) for name in approver.interrupt_on)]
        new = [name for name in named if name not in (*watched, *choice.no_approve)]
        self.settings = self.settings.with_rules(new, needed=True)

        model = choice.model.build(on_progress=self._transcript.show_progress)
        searchable = [] if any(isinstance(listed, ToolSearchMiddleware) for listed in middleware) else tools
        fitting = fitting_middleware(context_size(model), choice.model.max_tokens, searchable)
        has_limit = any(
            isinstance(listed, ResultLimit) or listed.name == "ResultLimit" for listed in middleware
        )
        default_limit = [] if has_limit else [ResultLimit()]
        middleware = [_AnswerToolErrors(), *default_limit, *middleware, *fitting]
        return create_agent(
            model,
            tools,
            system_prompt=self.settings.system,
            middleware=with_approval(middleware, watched, self.messages, self.pauses),
            checkpointer=self._saver,
        )


class _AnswerToolErrors(ToolErrorMiddleware[Any, Any]):
    """Gives the model a tool's error. A subclass, so that a user's `ToolErrorMiddleware` has another name."""

    def __init__(self) -> None:
        super().__init__(lambda error, request: f"The tool failed: {type(error).__name__}: {error}")


@contextmanager
def open_conversation(choice: AgentChoice, transcript: Transcript) -> Iterator[Conversation]:
    if choice.thread is not None and not choice.thread.strip():
        raise UsageError("--thread is empty. Give a name, or leave the option out to start a new thread.")
    thread = choice.thread or secrets.token_hex(4)
    database = Database(choice.database, create=True)
    with (
        database.lock(thread),
        _event_loop(transcript) as runner,
        _mcp_tools(choice.mcp, runner) as mcp_tools,
    ):
        stack = AsyncExitStack()
        try:
            saver = runner.run(stack.enter_async_context(database.open()))
            yield Conversation(thread, choice, transcript, runner, saver, mcp_tools)
        finally:
            runner.run(stack.aclose())


def _mcp_tools(files: list[Path], runner: asyncio.Runner) -> AbstractContextManager[list[BaseTool]]:
    if not files:
        return nullcontext([])
    try:
        from toolwire.cli.mcp import mcp_tools
    except ModuleNotFoundError:
        raise missing_extra("--mcp", "mcp") from None
    return mcp_tools(files, runner)


@contextmanager
def _event_loop(transcript: Transcript) -> Iterator[asyncio.Runner]:
    """Closing the loop waits for sync tools, which cannot be cancelled. If that takes long, say why."""
    notice = threading.Timer(1, transcript.console.print, [_STILL_RUNNING])
    notice.daemon = True
    try:
        with asyncio.Runner() as runner:
            try:
                yield runner
            finally:
                notice.start()
    finally:
        notice.cancel()
