"""Serves one turn of a thread and exits. Any worker, on any machine, can serve the next.

It needs toolwire's postgres extra, and the redis package.

export POSTGRES_URL=postgresql://... REDIS_URL=redis://...
python worker.py ticket-1 --user ada --say "refund A7"
python worker.py ticket-1 --user ada --decide approve
python worker.py ticket-1 --user ada     # goes on where a dead worker stopped
"""

import argparse
import json
import os
import sys

import psycopg
from agent import Context, build
from langgraph.cache.redis import RedisCache
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.types import Command
from redis import Redis

from toolwire.hooks import ThreadBusyError


def serve(thread, user, given):
    redis = Redis.from_url(os.environ["REDIS_URL"], socket_timeout=1, socket_connect_timeout=1)
    # With no prepared statements, this also works behind PgBouncer in transaction mode.
    connection = psycopg.connect(os.environ["POSTGRES_URL"], autocommit=True, prepare_threshold=None)
    with redis, connection:
        saver = PostgresSaver(connection)
        saver.setup()  # in a real fleet, once for each deployment
        config = {"configurable": {"thread_id": thread}}
        agent = build(saver, RedisCache(redis))
        stored = agent.get_state(config)
        if isinstance(given, Command) and not stored.interrupts:
            sys.exit("Nothing in this thread waits for a decision.")
        if given is None and not stored.values:
            sys.exit("This thread is new. Start it with --say.")
        state = agent.invoke(given, config, context=Context(user))
    if pauses := state.get("__interrupt__"):
        return {
            "needs_approval": [(call["name"], call["args"]) for call in pauses[0].value["action_requests"]]
        }
    return {"answer": state["messages"][-1].text}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("thread")
    parser.add_argument("--user", default="guest")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--say")
    action.add_argument("--decide", nargs="+", choices=["approve", "reject"], help="one for each call")
    options = parser.parse_args()
    if not {"POSTGRES_URL", "REDIS_URL"} <= os.environ.keys():
        parser.error("set POSTGRES_URL and REDIS_URL")

    given = None
    if options.say:
        given = {"messages": [{"role": "user", "content": options.say}]}
    elif options.decide:
        given = Command(resume={"decisions": [{"type": decision} for decision in options.decide]})
    try:
        print(json.dumps(serve(options.thread, options.user, given)))
    except ThreadBusyError as error:  # Another worker serves this thread.
        sys.exit(str(error))


if __name__ == "__main__":
    main()
