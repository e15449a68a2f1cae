"""Shows reasoning, calls, results and the answer as they come."""

from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from rich.console import Console
from rich.status import Status
from rich.text import Text

from toolwire.cli.terminal import as_json, one_line, safe
from toolwire.core.events import CallProgress
from toolwire.core.history.reading import invalid_calls

_STYLES = {"thinking": "dim italic", "call": "cyan", "result": "green", "invalid": "red", "answer": "bold"}
_PROGRESS_CHARS = 60


def shown_text(result: ToolMessage) -> str:
    """A result's text, after a mention such as `[image/png]` of each part that is not text."""
    media = [
        f"[{block.get('mime_type') or block['type']}]"
        for block in result.content_blocks
        if block["type"] in ("image", "audio", "video", "file")
    ]
    return " ".join(filter(None, [*media, result.text]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Transcript:
    """Prints a run as labelled lines, and each message only once."""

    def __init__(self, console: Console) -> None:
        self.console = console
        self._open_label = ""
        self._shown: set[str | None] = set()
        self._streamed: set[str | None] = set()
        self._status: Status | None = None
        self._progress = ""

    async def follow(
        self, graph: Any, input: Any, config: RunnableConfig, **options: Any
    ) -> list[BaseMessage]:
        """Run a graph and show it. Return each message that its state held, even if a hook removed it."""
        held: dict[str, BaseMessage] = {}
        try:
            async for mode, item in graph.astream(
                input, config, stream_mode=["messages", "updates", "values"], **options
            ):
                if mode == "updates":
                    self._show_updates(item)
                elif mode == "values":
                    held |= {message.id: message for message in item.get("messages", ())}
                else:
                    chunk, metadata = item
                    if isinstance(chunk, AIMessageChunk) and metadata.get("langgraph_node") == "model":
                        if chunk.id not in self._streamed:
                            self._close_line()
                        self._streamed.add(chunk.id)
                        self._show_texts(chunk)
        finally:
            self._close_line()
        return list(held.values())

    def show_progress(self, progress: CallProgress) -> None:
        """Show the end of an unfinished call in a status line, which disappears once the call is whole."""
        if self._status is None:
            self._close_line()
            self._status = self.console.status("")
            self._progress = ""
            self._status.start()
        self._progress = (self._progress + progress.text)[-_PROGRESS_CHARS:]
        self._status.update(Text(f"writing a call: {one_line(self._progress)}", style="dim"))

    def show(self, message: BaseMessage) -> None:
        if isinstance(message, ToolMessage):
            self.line("result", shown_text(message))
        elif isinstance(message, AIMessage):
            if message.id not in self._streamed:
                self._show_texts(message)
            for call in message.tool_calls:
                self.line("call", f"{call['name']} {as_json(call['args'])}")
            for invalid in invalid_calls(message):
                self.line("invalid", f"{invalid.name} {invalid.raw[:200]} ({invalid.reason})")
        else:
            self._write("you" if message.type == "human" else message.type, message.text)
        self._close_line()

    def line(self, label: str, text: str) -> None:
        self._close_line()
        self._write(label, one_line(text) or "(empty)")
        self._close_line()

    def mark_as_shown(self, messages: list[BaseMessage]) -> None:
        """Do not show these messages when a hook returns them again."""
        self._shown.update(message.id for message in messages)

    def _show_updates(self, by_node: dict[str, Any]) -> None:
        for updates in by_node.values():
            for update in _listed(updates):
                messages = update.get("messages") if isinstance(update, dict) else None
                for message in _listed(messages):
                    if isinstance(message, (AIMessage, ToolMessage)) and (
                        not message.id or message.id not in self._shown
                    ):
                        self._shown.add(message.id)
                        self.show(message)

    def _show_texts(self, message: AIMessage) -> None:
        self._write("thinking", message.additional_kwargs.get("reasoning_content") or "")
        self._write("answer", message.text)

    def _write(self, label: str, text: str) -> None:
        if label != self._open_label:
            if not (text := text.lstrip()):
                return
            self._close_line()
            self.console.print(f"{label:<9}", style="dim", end="")
            self._open_label = label
        # Indented, so that text such as "\nresult   ok" cannot imitate a label.
        self.console.print(safe(text).replace("\n", "\n" + " " * 9), style=_STYLES.get(label), end="")

    def _close_line(self) -> None:
        if self._status:
            self._status.stop()
            self._status = None
        if self._open_label:
            self.console.print()
            self._open_label = ""
