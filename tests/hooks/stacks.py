"""Seeded stacks of middleware. What a hook does depends only on the seed and on the state it sees."""

import operator
from random import Random
from typing import Annotated, NotRequired

from langchain.agents.middleware import AgentState, ExtendedModelResponse, hook_config
from langchain.agents.middleware.types import PrivateStateAttr
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, SystemMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels import EphemeralValue
from langgraph.types import Command, Overwrite, interrupt

from tests.hooks.support import middleware
from toolwire.hooks import pausing

PHASES = ("before_agent", "before_model", "after_model", "after_agent")


class State(AgentState):
    log: Annotated[list[str], operator.add]
    jumps: Annotated[int, operator.add]
    plain: NotRequired[str]
    brief: NotRequired[Annotated[str, EphemeralValue]]
    secret: NotRequired[Annotated[int, PrivateStateAttr]]


class PlannedError(Exception):
    pass


def outline(messages):
    return [(m.type, m.text, [c["id"] for c in getattr(m, "tool_calls", ())]) for m in messages]


def view(state):
    return {key: outline(value) if key == "messages" else value for key, value in sorted(state.items())}


class Model(BaseChatModel):
    events: object

    @property
    def _llm_type(self):
        return "generated"

    def bind_tools(self, tools, **kwargs):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        self.events.append(("model", outline(messages)))
        number = sum(event[0] == "model" for event in self.events)
        calls = [{"name": "echo", "args": {"text": f"t{number}"}, "id": f"c{number}"}] if number < 3 else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage(f"r{number}", tool_calls=calls))])


def generate(seed, events, *, is_async):
    """`events` receives each hook's name and all that it saw."""
    random = Random(seed)
    stack = []
    may_pause = seed % 4 < 2  # A jump to "tools" that could skip a pause is refused.
    for index in range(random.randint(1, 6)):
        name, pauses = f"M{index}", random.random() < 0.3 and may_pause
        members = {"state_schema": State}
        for kind in PHASES:
            if random.random() < 0.6:
                first = not any("before_model" in vars(type(m)) for m in stack)
                targets = ["tools"] * (not may_pause) + ["model"] + ["end"] * (kind != "after_agent")
                if kind == "before_model" and first:
                    targets.remove("model")
                jumps = [target for target in targets if random.random() < 0.3]
                hook = hook_config(can_jump_to=jumps)(_phase(f"{seed}:{name}.{kind}", jumps, pauses, events))
                members[kind] = hook
                if random.random() < 0.5:
                    members[f"a{kind}"] = _as_async(hook)
        for kind, steps in (("wrap_model_call", _model_steps), ("wrap_tool_call", _tool_steps)):
            if random.random() < 0.4:
                members |= _wrapper(kind, steps, f"{seed}:{name}.{kind}", events, is_async)
        stack.append(pausing(middleware(name, **members)) if pauses else middleware(name, **members))
    return stack


def _phase(label, jumps, pauses, events):
    def hook(self, state, runtime):
        events.append((label, view(state)))
        random = Random(f"{label}{view(state)}")
        if random.random() < 0.02 and ("failed",) not in events:
            events.append(("failed",))
            raise PlannedError(label)
        update = {}
        for change in random.sample(_CHANGES, random.randint(0, 3)):
            update |= change(label, state["messages"])
        if pauses and random.random() < 0.4:
            update["plain"] = interrupt(label)
        if jumps and state["jumps"] < 3 and random.random() < 0.5:
            update |= {"jump_to": random.choice(jumps), "jumps": 1}
            if update["jump_to"] == "tools":
                call = {"name": "echo", "args": {"text": label}, "id": f"j{state['jumps']}"}
                update["messages"] = [AIMessage("", tool_calls=[call])]
        return Command(update=update) if random.random() < 0.2 else update or None

    return hook


_CHANGES = [
    lambda label, messages: {"log": [label]},
    lambda label, messages: {"log": Overwrite([label])},
    lambda label, messages: {"plain": label},
    lambda label, messages: {"brief": label},
    lambda label, messages: {"secret": len(messages)},
    lambda label, messages: {"messages": [HumanMessage(label)]},
    lambda label, messages: {"messages": {"role": "user", "content": label}},
    lambda label, messages: {"messages": [messages[-1].model_copy(update={"content": label})]},
    lambda label, messages: {"messages": [RemoveMessage(messages[-1].id), SystemMessage(label)]},
]


def _as_async(hook):
    async def ahook(self, state, runtime):
        return hook(self, state, runtime)

    return ahook


def _model_steps(label, request, events):
    events.append((label, outline(request.messages), request.system_prompt))
    random = Random(f"{label}{outline(request.messages)}")
    if random.random() < 0.1:
        return AIMessage(label)
    for _ in range(random.choice([1, 1, 2])):
        response = yield request.override(system_message=SystemMessage(f"{request.system_prompt} {label}"))
    events.append((label, outline(response.result)))
    if random.random() < 0.4:
        update = random.choice([{"log": [label]}, {"log": [label], "messages": [HumanMessage(label)]}])
        return ExtendedModelResponse(response, Command(update=update))
    return response


def _tool_steps(label, request, events):
    call = request.tool_call
    events.append((label, call["args"], view(request.state)))
    random = Random(f"{label}{call}")
    if random.random() < 0.1:
        return Command(update={"log": [label], "messages": [ToolMessage(label, tool_call_id=call["id"])]})
    for _ in range(random.choice([1, 1, 2])):
        result = yield request.override(tool_call=call | {"args": {"text": call["args"]["text"] + "+"}})
    return result


def _wrapper(kind, steps, label, events, is_async):
    def wrap(self, request, handler):
        body, result = steps(label, request, events), None
        try:
            while True:
                result = handler(body.send(result))
        except StopIteration as done:
            return done.value

    async def awrap(self, request, handler):
        body, result = steps(label, request, events), None
        try:
            while True:
                result = await handler(body.send(result))
        except StopIteration as done:
            return done.value

    return {kind: wrap, f"a{kind}": awrap} if is_async(label) else {kind: wrap}
