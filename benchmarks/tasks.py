"""Whole tasks on a real model and a real Ollama: python -m benchmarks.tasks URL.

The tasks and the three servers are the conformance suite's, whose `tasks` folder has to be on the path.
"""

import contextlib
import io
import re
import sys
import warnings

import run as suite

from benchmarks.page import write_between
from tests.support.gateway import serving
from toolwire import ChatToolwire
from toolwire.gateway import create_app

SERVERS = {"tools": "is set up rightly", "leaky": "leaves calls in the text", "chat": "refuses tools"}
HEAD = "| The server | LangChain | toolwire | LangChain through the gateway |\n|---|---|---|---|\n"


def score(arm, url, model):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        suite.score(arm, url, model, suite.TASKS)
    print(model, printed.getvalue(), end="", flush=True)
    done, _, harmed, calls = re.findall(r"\d+", printed.getvalue())
    return f"**{done}** ({harmed}, {calls})"


def row(url, name):
    model = f"granite4:{name}"
    with serving(create_app(ChatToolwire(model=model, base_url=url))) as gateway:
        cells = [score("stock", url, model), score("toolwire", url, model), score("stock", gateway, model)]
    return f"| {SERVERS[name]} | {' | '.join(cells)} |\n"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The (server takes no tools|model's reply has neither)")
    write_between("tasks", HEAD + "".join(row(sys.argv[1], name) for name in SERVERS))
