"""A real MCP server. It writes its process id, and the notes that it takes, into the current folder."""

import os
import sys
import threading
from pathlib import Path

from mcp.server.fastmcp import Audio, FastMCP, Image

server = FastMCP("notes", port=int(os.environ.get("PORT", "0")), log_level="ERROR")
taken = []


@server.tool()
def jot(text: str) -> str:
    """Write a note down."""
    taken.append(text)
    with Path("notes.txt").open("a") as notes:
        notes.write(f"{text}\n")
    return f"note {len(taken)} for {os.environ.get('OWNER')}"


@server.tool(structured_output=False)
def snapshot():
    """Give a picture and a sound."""
    return [Image(data=b"\x89PNG", format="png"), Audio(data=b"RIFF", format="wav")]


@server.tool()
def fail() -> str:
    """Raise."""
    raise ValueError("out of ink")


@server.tool()
def crash() -> str:
    """Die."""
    os._exit(1)


if __name__ == "__main__":
    Path(f"{os.getpid()}.pid").touch()
    print("\x1b[2Ja banner", flush=True)
    print("\x1b[2Ja log line", file=sys.stderr, flush=True)
    server.run(os.environ.get("TRANSPORT", "stdio"))
    if "STUBBORN" in os.environ:
        threading.Event().wait(120)
