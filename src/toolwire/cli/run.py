"""`toolwire run`: one question. Standard output holds the answer and nothing else."""

import shlex
import sys
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from toolwire.cli.approval import ask_person, decide_all, waiting_calls
from toolwire.cli.conversation import Conversation, open_conversation
from toolwire.cli.options import AgentChoice
from toolwire.cli.terminal import console, print_json, read_text, safe, stdout_to_stderr
from toolwire.cli.transcript import Transcript, shown_text
from toolwire.core.errors import ToolwireError, UsageError
from toolwire.core.finish import ended_normally


def run_once(choice: AgentChoice, question: str | None, decision: str | None, *, as_json: bool) -> bool:
    """Ask the question or give the decision. Return True if the agent has answered, False if it is paused."""
    transcript = Transcript(console(stderr=True))
    thread = choice.thread
    try:
        with stdout_to_stderr(), open_conversation(choice, transcript) as conversation:
            thread = conversation.thread
            conversation.send(_first_input(conversation, question, decision))
            while conversation.pauses and sys.stdin.isatty() and not as_json:
                conversation.send(ask_person(conversation.pauses))
        report = _report(conversation)
    except Exception as error:
        if as_json:
            print_json({"status": "failed", "thread": thread, "error": str(error)})
        raise
    if as_json:
        print_json(report | ({"trace": conversation.trace.runs} if choice.trace else {}))
    elif conversation.pauses:
        again = f"Paused. Run again with --thread {shlex.quote(thread)} --decide approve (or reject)."
        transcript.console.print(safe(again), style="yellow")
    elif not (sys.stdout.isatty() and sys.stderr.isatty()):  # A terminal has shown it already.
        print(safe(report["answer"]))
    return not conversation.pauses


def _first_input(conversation: Conversation, question: str | None, decision: str | None) -> Any:
    if decision:
        if question or not conversation.pauses:
            raise UsageError("--decide takes no question, and needs a --thread that is paused.")
        return decide_all(conversation.pauses, decision)
    if conversation.pauses:
        raise UsageError(f"Thread {conversation.thread} is paused: pass --decide approve or --decide reject.")
    if question is None and not sys.stdin.isatty():
        question = read_text(None)
    if not (question and question.strip()):
        raise UsageError("Give a question, as an argument or on standard input.")
    return question.strip()


def _report(conversation: Conversation) -> dict[str, Any]:
    turn = conversation.turn
    replies = [message for message in turn if isinstance(message, AIMessage)]
    finish_reason = replies[-1].response_metadata.get("finish_reason") if replies else None
    if finish_reason and not ended_normally(finish_reason) and not conversation.pauses:
        raise ToolwireError(
            f"The answer was cut short ({finish_reason}). It is kept in thread {conversation.thread}."
        )
    if replies and (refusal := replies[-1].additional_kwargs.get("refusal")):
        raise ToolwireError(f"The model refused: {refusal}")
    messages = conversation.messages
    answer = str(messages[-1].text) if messages and messages[-1].type != "human" else ""
    counts: list[Any] = [reply.usage_metadata for reply in replies if reply.usage_metadata]
    return {
        "status": "paused" if conversation.pauses else "answered",
        "thread": conversation.thread,
        "answer": None if conversation.pauses else answer,
        "tool_calls": _calls_with_results(turn),
        "waiting": [
            {"name": call["name"], "args": call["args"]} for call in waiting_calls(conversation.pauses)
        ],
        "usage": {name: sum(count[name] for count in counts) for name in ("input_tokens", "output_tokens")},
    }


def _calls_with_results(turn: list[BaseMessage]) -> list[dict[str, Any]]:
    calls: list[dict[str, Any]] = []
    latest: dict[str | None, dict[str, Any]] = {}  # Some servers use the same call id in every reply.
    for message in turn:
        if isinstance(message, AIMessage):
            for call in message.tool_calls:
                latest[call["id"]] = {"name": call["name"], "args": call["args"], "result": None}
                calls.append(latest[call["id"]])
        elif isinstance(message, ToolMessage) and message.tool_call_id in latest:
            latest[message.tool_call_id]["result"] = shown_text(message)
    return calls
