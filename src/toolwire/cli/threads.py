"""`toolwire threads`."""

import asyncio
from datetime import datetime
from typing import Any

from langchain_core.messages import messages_to_dict
from rich.table import Table
from rich.text import Text

from toolwire.cli.approval import waiting_calls
from toolwire.cli.storage import StoredThread, open_saver, read_thread, thread_names
from toolwire.cli.terminal import console, one_line, print_json
from toolwire.cli.transcript import Transcript
from toolwire.errors import UsageError


def run_threads(name: str | None, database: str | None, *, as_json: bool) -> None:
    threads = asyncio.run(_read(name, database))
    if name is None:
        _list([_summary(thread) for thread in threads], as_json=as_json)
    elif not threads:
        raise UsageError(f"There is no thread {name!r}. `toolwire threads` lists them.")
    elif as_json:
        print_json({**_summary(threads[0]), "messages": messages_to_dict(threads[0].messages)})
    else:
        transcript = Transcript(console())
        for message in threads[0].messages:
            transcript.show(message)
        for call in waiting_calls(threads[0].pauses):
            transcript.line("paused", f"{call['name']} waits for approval")


async def _read(name: str | None, database: str | None) -> list[StoredThread]:
    async with open_saver(database, create=False) as saver:
        names = await thread_names(saver) if name is None else {name}
        threads = [thread for each in names if (thread := await read_thread(saver, each))]
    return sorted(threads, key=lambda thread: thread.updated, reverse=True)


def _summary(thread: StoredThread) -> dict[str, Any]:
    return {
        "thread": thread.name,
        "updated": thread.updated,
        "messages": len(thread.messages),
        "paused": bool(thread.pauses),
        "first": next((message.text for message in thread.messages if message.type == "human"), ""),
    }


def _list(summaries: list[dict[str, Any]], *, as_json: bool) -> None:
    if as_json:
        print_json(summaries)
        return
    table = Table("thread", "updated", "messages", "state", "first message", box=None)
    table.columns[0].overflow = "fold"
    for summary in summaries:
        updated = datetime.fromisoformat(summary["updated"]).astimezone().strftime("%Y-%m-%d %H:%M")
        cells = (
            summary["thread"],
            updated,
            summary["messages"],
            "paused" if summary["paused"] else "",
            summary["first"],
        )
        table.add_row(*(Text(one_line(str(cell), 80)) for cell in cells))
    console().print(table if summaries else "No threads yet. `toolwire chat` starts one.", soft_wrap=False)
