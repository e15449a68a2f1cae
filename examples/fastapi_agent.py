"""An agent behind FastAPI, as server-sent events: reasoning, text, live progress, approval and resume.

It needs fastapi and uvicorn. Set MODEL, OPENAI_BASE_URL and OPENAI_API_KEY, and then:

uvicorn fastapi_agent:app
curl -N localhost:8000/threads/t1/messages --json '{"text": "Refund order A7."}'
curl -N localhost:8000/threads/t1/decision --json '{"type": "approve"}'

Whoever knows a thread's id can use it, so a real service checks who owns the thread first.
"""

import asyncio
import logging
import os
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Annotated, Literal

from fastapi import Body, Depends, FastAPI, HTTPException, Request
from fastapi.sse import EventSourceResponse, ServerSentEvent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from toolwire import ChatToolwire, create_agent
from toolwire.hooks import ThreadBusyError, ThreadLock

DATABASE = os.environ.get("THREADS_DB", "threads.db")


def refund(order: str) -> str:
    """Pay an order back."""
    return f"Order {order} is refunded."


@asynccontextmanager
async def lifespan(app):
    async with AsyncSqliteSaver.from_conn_string(DATABASE) as saver:
        model = ChatToolwire(model=os.environ["MODEL"], stream_progress=True)
        approval = HumanInTheLoopMiddleware({"refund": True})
        yield {"agent": create_agent(model, [refund], middleware=[approval], checkpointer=saver)}


app = FastAPI(lifespan=lifespan)


def events_in(mode, item):
    """What the browser is told about one item of LangGraph's stream, as pairs of a name and data."""
    if mode == "custom" and "call_progress" in item:
        yield "progress", asdict(item["call_progress"])  # only for display: the call may turn out invalid
    elif mode == "updates":
        for pause in item.get("__interrupt__", ()):
            yield "approval", pause.value["action_requests"]
    elif mode == "messages" and isinstance(message := item[0], ToolMessage):
        yield "result", {"id": message.tool_call_id, "text": message.text}
    elif mode == "messages" and isinstance(message, AIMessage):
        if reasoning := message.additional_kwargs.get("reasoning_content"):
            yield "reasoning", reasoning
        if message.text:
            yield "text", message.text


class Turn:
    """One run of the agent, in a task of its own that can be cancelled at any moment."""

    def __init__(self, agent, thread):
        self.agent = agent
        self.config = {"configurable": {"thread_id": thread}}
        self.task = None

    async def waiting_calls(self):
        pauses = (await self.agent.aget_state(self.config)).interrupts
        return [call for pause in pauses for call in pause.value["action_requests"]]

    async def events(self, given):
        queue = asyncio.Queue()
        self.task = asyncio.create_task(self._run(given, queue))
        name = None
        while name not in ("done", "error"):
            name, data = await queue.get()
            yield ServerSentEvent(event=name, data=data)

    async def _run(self, given, queue):
        modes = ["messages", "custom", "updates"]
        try:
            async for mode, item in self.agent.astream(given, self.config, stream_mode=modes):
                for event in events_in(mode, item):
                    queue.put_nowait(event)
        except Exception:
            logging.exception("The run failed")
            queue.put_nowait(("error", "The run failed."))
        else:
            queue.put_nowait(("done", {}))


async def open_turn(request: Request, thread: str):
    """FastAPI runs the code after `yield` when the response ends, also if the client has gone.

    A run locks its thread by itself. Taking the lock here gives a busy thread its 409 before events start.
    """
    turn = Turn(request.state.agent, thread)
    try:
        async with ThreadLock(DATABASE, thread, wait=1):
            try:
                yield turn
            finally:
                if turn.task:
                    turn.task.cancel()  # This closes the request to the model.
                    await asyncio.wait([turn.task])
    except ThreadBusyError as error:
        raise HTTPException(409, str(error)) from None


OpenTurn = Annotated[Turn, Depends(open_turn)]


async def paused_calls(turn: OpenTurn):
    if calls := await turn.waiting_calls():
        return calls
    raise HTTPException(409, "Nothing in this thread waits for a decision.")


@app.post("/threads/{thread}/messages", response_class=EventSourceResponse)
async def send_message(turn: OpenTurn, text: Annotated[str, Body(embed=True)]):
    async for event in turn.events({"messages": [("user", text)]}):
        yield event


@app.post("/threads/{thread}/decision", response_class=EventSourceResponse)
async def decide(
    turn: OpenTurn,
    calls: Annotated[list, Depends(paused_calls)],
    type: Annotated[Literal["approve", "reject"], Body(embed=True)],
):
    async for event in turn.events(Command(resume={"decisions": [{"type": type} for _ in calls]})):
        yield event
