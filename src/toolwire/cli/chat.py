"""`toolwire chat`."""

import importlib
import io
import sys
from contextlib import suppress
from typing import Any

from toolwire.cli.approval import ask_person
from toolwire.cli.conversation import Conversation, open_conversation
from toolwire.cli.options import AgentChoice
from toolwire.cli.terminal import console, one_line, print_error
from toolwire.cli.transcript import Transcript
from toolwire.core.errors import UsageError

_EXIT_COMMANDS = ("/exit", "/quit")
_HELP = """\
/tools   list the tools, and which of them need approval
/exit    leave; so does Ctrl+D. The thread is kept.
Ctrl+C   stop a turn
Any other line goes to the agent."""
_RECALLED_MESSAGES = 6


def run_chat(choice: AgentChoice) -> None:
    with suppress(ImportError):  # Line editing, where Python has it.
        importlib.import_module("readline")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig")
    transcript = Transcript(console())
    with open_conversation(choice, transcript) as conversation:
        notice = f"Thread {one_line(conversation.thread)}. Ctrl+C stops a turn; Ctrl+D leaves; see /help."
        transcript.console.print(notice, style="dim")
        for message in conversation.messages[-_RECALLED_MESSAGES:]:
            transcript.show(message)
        while (user_input := _read_input(conversation)) is not None:
            try:
                conversation.send(user_input)
            except KeyboardInterrupt:
                transcript.console.print("Stopped.", style="yellow")
            except Exception as error:
                print_error(error)


def _read_input(conversation: Conversation) -> Any:
    """The person's next line or decision; None once they leave."""
    while True:
        try:
            if conversation.pauses:
                return ask_person(conversation.pauses)
            line = input("you      " if sys.stdin.isatty() else "").strip()
        except EOFError:
            print()
            return None
        except UnicodeDecodeError:
            raise UsageError("Standard input is not UTF-8. Save it as UTF-8.") from None
        except KeyboardInterrupt:
            print()
            continue
        if line == "/help":
            console().print(_HELP, style="dim")
        elif line == "/tools":
            _print_tools(conversation)
        elif line:
            return None if line in _EXIT_COMMANDS else line


def _print_tools(conversation: Conversation) -> None:
    for tool in conversation.tools:
        mark = " (needs approval)" if conversation.settings.needs_approval(tool) else ""
        console().print(one_line(f"{tool.name}{mark}: {tool.description}", 120))
    if not conversation.tools:
        console().print("No tools. Load some with --tools or --mcp.")
