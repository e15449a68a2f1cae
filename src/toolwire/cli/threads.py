"""`toolwire threads`."""

import asyncio
from datetime import datetime
from typing import Any

from langchain_core.messages import messages_to_dict
from rich.table import Table
from rich.text import Text

from toolwire.cli.approval import waiting_calls
from toolwire.cli.database import Database
from toolwire.cli.storage import StoredThread, list_threads, read_thread
from toolwire.cli.terminal import console, one_line, print_json
from toolwire.cli.transcript import Transcript
from toolwire.core.errors import UsageError


def run_threads(name: str | None, location: str | None, *, as_json: bool, delete: bool) -> None:
    if delete and name is None:
        raise UsageError("Name the thread to delete: toolwire threads NAME --delete.")
    asyncio.run(_run(name, Database(location, create=False), as_json, delete))


async def _run(name: str | None, database: Database, as_json: bool, delete: bool) -> None:
    async with database.open() as saver:
        has_tables = await saver.has_tables()
        if name is None:
            summaries = await list_threads(saver) if has_tables else []
            if as_json:
                print_json(summaries)
            else:
                _print_table(summaries)
        elif has_tables and delete and await saver.has_thread(name):
            with database.lock(name):
                await saver.adelete_thread(name)
            if as_json:
                print_json({"thread": name, "deleted": True})
            else:
                console().print(f"Deleted thread {one_line(name)}.")
        elif has_tables and (thread := await read_thread(saver, name)):
            if as_json:
                print_json({**thread.summary(), "messages": messages_to_dict(thread.messages)})
            else:
                _print_thread(thread)
        else:
            raise UsageError(f"There is no thread {name!r}. `toolwire threads` lists them.")


def _print_thread(thread: StoredThread) -> None:
    transcript = Transcript(console())
    for message in thread.messages:
        transcript.show(message)
    for call in waiting_calls(thread.pauses):
        transcript.line("paused", f"{call['name']} waits for approval")


def _print_table(summaries: list[dict[str, Any]]) -> None:
    table = Table("thread", "updated", "messages", "state", "first message", box=None)
    table.columns[0].overflow = "fold"
    for summary in summaries:
        updated = datetime.fromisoformat(summary["updated"]).astimezone() if summary["updated"] else None
        state = "paused" if summary["paused"] else ""
        cells = (
            summary["thread"],
            f"{updated:%Y-%m-%d %H:%M}" if updated else "",
            summary["messages"],
            "damaged" if "error" in summary else state,
            summary["first"],
        )
        table.add_row(*(Text(one_line(str(cell), 80)) for cell in cells))
    console().print(table if summaries else "No threads yet. `toolwire chat` starts one.", soft_wrap=False)
