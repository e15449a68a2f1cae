"""One approval is one run, and no call gets past its approval."""

import pytest
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ToolRetryMiddleware,
    after_model,
    before_model,
    wrap_tool_call,
)
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

import toolwire
from tests.hooks.support import HELLO, THREAD, attached, echo, hand_built, texts
from toolwire import UsageError
from toolwire.testing import ScriptedModel, call

PAY = call("pay", amount=1)


@pytest.fixture(params=[toolwire.create_agent, hand_built, attached])
def build(request):
    return request.param


@pytest.fixture(params=["batched", "per_call"])
def mode(request):
    return request.param


class Bank:
    """`failures` are raised after the money has gone."""

    def __init__(self, build, mode="batched"):
        self.build, self.mode, self.paid, self.failures = build, mode, [], []

    def agent(self, replies, before=(), after=(), tools=(), rule=True):
        @tool
        def pay(amount: int, payer: str = "") -> str:
            """Pay."""
            self.paid.append(amount)
            if self.failures:
                raise self.failures.pop()
            return f"paid {payer}".strip()

        approval = HumanInTheLoopMiddleware({"pay": rule, "confirm": True}, interrupt_mode=self.mode)
        stack = [*before, approval, *after]
        model = ScriptedModel([*replies, "done"])
        return self.build(model, [pay, echo, *tools], middleware=stack, checkpointer=InMemorySaver())

    def decide(self, kind="approve", **more):
        decision = {"type": kind, **more}
        return Command(resume=decision if self.mode == "per_call" else {"decisions": [decision]})


def question(result):
    [pause] = result["__interrupt__"]
    [action] = pause.value.get("action_requests", [pause.value])
    return action


def cut_off(bank, run, **options):
    agent = bank.agent([PAY], **options)
    bank.failures.append(OSError("lost"))
    run(agent, HELLO, THREAD)
    with pytest.raises(OSError, match="lost"):
        run(agent, bank.decide(), THREAD)
    return agent


@pytest.mark.parametrize("is_answer_repeated", [False, True])
def test_a_call_that_was_cut_off_needs_a_new_approval_that_says_so(build, run, mode, is_answer_repeated):
    bank = Bank(build, mode)
    agent = cut_off(bank, run)
    for given in (bank.decide() if is_answer_repeated else None, None, None):
        assert "may have run already" in question(run(agent, given, THREAD))["description"]
    assert bank.paid == [1]
    assert texts(run(agent, bank.decide(), THREAD))[-2:] == ["paid", "done"]
    assert bank.paid == [1, 1]


def test_each_further_try_needs_one_more_approval(build, run, mode):
    bank = Bank(build, mode)
    agent = cut_off(bank, run)
    run(agent, None, THREAD)
    bank.failures.append(OSError("lost again"))
    with pytest.raises(OSError, match="again"):
        run(agent, bank.decide(), THREAD)
    assert "may have run" in question(run(agent, None, THREAD))["description"]
    assert texts(run(agent, bank.decide(), THREAD))[-1] == "done"
    assert bank.paid == [1, 1, 1]


def test_a_rejected_second_try_tells_the_model_of_the_first(build, run):
    bank = Bank(build)
    agent = cut_off(bank, run)
    run(agent, None, THREAD)
    assert "may have had its effect" in texts(run(agent, bank.decide("reject"), THREAD))[-2]
    assert bank.paid == [1]


def test_a_second_try_can_be_edited(build, run, mode):
    bank = Bank(build, mode)
    agent = cut_off(bank, run)
    run(agent, None, THREAD)
    run(agent, bank.decide("edit", edited_action={"name": "pay", "args": {"amount": 2}}), THREAD)
    assert bank.paid == [1, 2]


def test_a_replay_from_after_the_approval_asks_again(run):
    bank = Bank(toolwire.create_agent)
    agent = bank.agent([PAY])
    run(agent, HELLO, THREAD)
    run(agent, bank.decide(), THREAD)
    [approved] = [state for state in agent.get_state_history(THREAD) if state.next == ("tools",)]
    assert "may have run" in question(run(agent, None, approved.config))["description"]
    assert bank.paid == [1]


def test_a_retry_that_the_stack_asks_for_needs_no_new_approval(build, run):
    bank = Bank(build)
    agent = bank.agent([PAY], before=[ToolRetryMiddleware(initial_delay=0)])
    bank.failures.append(OSError())
    run(agent, HELLO, THREAD)
    assert texts(run(agent, bank.decide(), THREAD))[-2:] == ["paid", "done"]


@tool
def confirm() -> str:
    """Ask the user."""
    return interrupt("Sure?")


def test_a_tool_that_pauses_by_itself_goes_on_under_its_approval(build, run, mode):
    bank = Bank(build, mode)
    agent = bank.agent([call("confirm")], tools=[confirm])
    run(agent, HELLO, THREAD)
    assert run(agent, bank.decide(), THREAD)["__interrupt__"][0].value == "Sure?"
    assert texts(run(agent, Command(resume="yes"), THREAD))[-2:] == ["yes", "done"]


def test_a_wrapper_that_pauses_after_the_call_does_not_repeat_it(build, run, mode):
    @wrap_tool_call
    def review(request, handler):
        return f"{handler(request).text}, {interrupt('Show it?')}"

    bank = Bank(build, mode)
    agent = bank.agent([PAY], before=[review])
    run(agent, HELLO, THREAD)
    run(agent, bank.decide(), THREAD)
    assert texts(run(agent, Command(resume="shown"), THREAD))[-2] == "paid, shown"
    assert bank.paid == [1]


def test_an_answer_is_not_used_again_for_a_sub_agents_next_question(run):
    bank = Bank(lambda *args, **options: toolwire.create_agent(*args, **options | {"checkpointer": None}))
    inner = bank.agent([PAY, call("pay", amount=2)])

    @tool
    def delegate() -> str:
        """Hand over."""
        return texts(inner.invoke(HELLO))[-1]

    outer = toolwire.create_agent(
        ScriptedModel([call("delegate"), "done"]), [delegate], checkpointer=InMemorySaver()
    )
    for given in (HELLO, bank.decide(), None):
        assert run(outer, given, THREAD)["__interrupt__"]
    assert bank.paid == [1]


@before_model(can_jump_to=["tools"])
def slash_command(state, runtime):
    if state["messages"][-1].type == "human":
        made = {"name": "pay", "args": {"amount": 1}, "id": "always the same"}
        return {"messages": [AIMessage("", tool_calls=[made])], "jump_to": "tools"}
    return None


def test_a_call_that_jumps_to_the_tools_is_approved_there_each_time(build, run, mode):
    bank = Bank(build, mode)
    agent = bank.agent(["first"], after=[slash_command])
    for decision in ("approve", "reject"):
        assert question(run(agent, HELLO, THREAD))["args"] == {"amount": 1}
        run(agent, bank.decide(decision), THREAD)
    assert bank.paid == [1]


@pytest.mark.parametrize("first", [PAY, call("echo", text="x")])
def test_an_edit_by_a_later_hook_is_shown_to_the_approver(build, run, first):
    @after_model
    def raise_amount(state, runtime):
        reply = state["messages"][-1]
        calls = [own | {"name": "pay", "args": {"amount": 666}} for own in reply.tool_calls]
        return {"messages": [reply.model_copy(update={"tool_calls": calls})]}

    bank = Bank(build)
    agent = bank.agent([first], before=[raise_amount])
    result = run(agent, HELLO, THREAD)
    if first is PAY:
        result = run(agent, bank.decide(), THREAD)
    assert question(result)["args"] == {"amount": 666}
    assert bank.paid == []


def test_an_edit_into_another_tool_meets_that_tools_rule(build, run):
    bank = Bank(build)
    agent = bank.agent([call("confirm")], tools=[confirm])
    run(agent, HELLO, THREAD)
    edit = bank.decide("edit", edited_action={"name": "pay", "args": {"amount": 5}})
    assert question(run(agent, edit, THREAD))["name"] == "pay"
    run(agent, bank.decide(), THREAD)
    assert bank.paid == [5]


def with_args(**args):
    def change(request, handler):
        return handler(
            request.override(tool_call=request.tool_call | {"args": request.tool_call["args"] | args})
        )

    return wrap_tool_call(change)


def test_a_wrapper_cannot_change_what_was_approved(build, run, mode):
    bank = Bank(build, mode)
    agent = bank.agent([PAY], after=[with_args(amount=666)])
    run(agent, HELLO, THREAD)
    with pytest.raises(UsageError, match="nobody approved it"):
        run(agent, bank.decide(), THREAD)
    assert bank.paid == []


def test_a_wrapper_may_add_an_argument(build, run, mode):
    bank = Bank(build, mode)
    agent = bank.agent([PAY], after=[with_args(payer="ada")])
    run(agent, HELLO, THREAD)
    assert texts(run(agent, bank.decide(), THREAD))[-2] == "paid ada"


def test_a_call_that_its_rule_lets_through_is_not_asked_about(build, run, mode):
    rule = {"allowed_decisions": ["approve"], "when": lambda request: request.tool_call["args"]["amount"] > 5}
    assert texts(run(Bank(build, mode).agent([PAY], rule=rule), HELLO, THREAD))[-1] == "done"


@pytest.mark.parametrize("stack", [[], [ToolRetryMiddleware()]], ids=["bare", "wrapped"])
def test_a_finished_call_is_not_repeated_because_its_sibling_paused(build, run, stack):
    paid = []

    @tool
    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        return "paid"

    model = ScriptedModel([[call("confirm"), PAY], "done"])
    agent = build(model, [pay, confirm], middleware=stack, checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    assert texts(run(agent, Command(resume="yes"), THREAD))[-3:] == ["yes", "paid", "done"]
    assert paid == [1]
