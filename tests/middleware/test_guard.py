import re

import pytest
from langchain.agents.middleware import ModelFallbackMiddleware, SummarizationMiddleware, before_model
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from tests.hooks.support import HELLO, THREAD, echo, texts
from toolwire import UsageError
from toolwire.middleware import MessageQuota, Reask, WordGuard
from toolwire.middleware.words import WordList
from toolwire.testing import ScriptedModel, call

WORDS = ["hack", "top secret", "密码", "Straße", "c++", "ガス", re.compile(r"\b\d{3}-\d{4}\b")]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("HACK it", "* it"),
        ("ｈａｃｋ　ｉｔ！", "*　ｉｔ！"),
        ("ha\u200bck", "*"),
        ("我要hack系统", "我要*系统"),
        ("我的密码是", "我的*是"),
        ("ﬁne: Top\n Secret.", "ﬁne: *."),
        ("STRASSE, straße", "*, *"),
        ("in c++20", "in *20"),
        ("ｶﾞｽです", "*です"),
        ("call ５５５-１２３４ or 555-1234", "call * or *"),
        ("a_hack_b", "a_*_b"),
        ("shack hackney c+", None),
        ("", None),
    ],
)
def test_words_are_found_and_masked(text, masked):
    words = WordList(WORDS, whole_words=True)
    assert words.found_in(text) == (masked is not None)
    assert words.masked(text, "*") == (masked or text)


@pytest.mark.parametrize(
    ("words", "text", "masked"),
    [
        (["top", "top secret", "secret"], "  top \t secret, top", "  *, *"),
        (["top secret", "top"], "top secrets", "* secrets"),
        (["哈哈"], "哈哈哈哈哈", "**哈"),
        (["🙂", "bad"], "\ud83d 🙂 bad", "\ud83d * *"),
    ],
)
def test_the_longest_whole_word_is_masked(words, text, masked):
    assert WordList(words, whole_words=True).masked(text, "*") == masked


def test_one_word_among_50000_is_found():
    words = WordList((f"word{number}x" for number in range(50_000)), whole_words=True)
    assert words.masked("word49999x word50000x word7xy", "*") == "* word50000x word7xy"


def test_only_new_text_is_searched(build, monkeypatch):
    searched, search = [], WordList._search
    monkeypatch.setattr(WordList, "_search", lambda self, text: searched.append(text) or search(self, text))
    guard = WordGuard(WORDS, reply="no")
    agent = build(ScriptedModel(list("123")), middleware=[guard], checkpointer=InMemorySaver())
    for text in ("one", "two", "three"):
        agent.invoke({"messages": [HumanMessage(text, id=text)]}, THREAD)
    assert searched == ["one", "two", "three"]
    edited = {"messages": [HumanMessage("one", id="one"), ("ai", "1"), HumanMessage("hack", id="two")]}
    assert texts(build(ScriptedModel(), middleware=[guard]).invoke(edited))[-1] == "no"


def test_part_of_a_word_is_found_on_request():
    assert WordList("hack", whole_words=False).masked("a hacker", "*") == "a *er"
    assert not WordList([], whole_words=True).found_in("anything")


@pytest.mark.parametrize("options", [{"words": [" "]}, {"words": [3]}, {"words": ["x"], "output": True}])
def test_bad_options_are_refused(options):
    with pytest.raises(UsageError):
        WordGuard(**options)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    "content",
    [
        "private: hack",
        ["private", "hack"],
        [IMAGE, {"type": "text", "text": "private ha"}, {"type": "text", "text": "ck"}],
    ],
)
def test_a_blocked_message_never_reaches_the_model(build, run, content):
    model = ScriptedModel(["hi"])
    agent = build(model, middleware=[WordGuard(WORDS, reply="no")], checkpointer=InMemorySaver())
    assert texts(run(agent, {"messages": [HumanMessage(content)]}, THREAD))[-1] == "no"
    assert texts(run(agent, HELLO, THREAD))[-1] == "hi"
    (request,) = model.requests
    assert [m["content"] for m in request.messages] == ["[This message was withheld.]", "no", "hello"]


def test_a_history_that_the_client_sends_again_is_cleaned_and_goes_on(build):
    model, original = ScriptedModel(["hi"]), HumanMessage("hack")
    agent = build(model, middleware=[WordGuard(["hack", "withheld"])])
    assert texts(agent.invoke({"messages": [original, ("ai", "no"), "hello"]}))[-1] == "hi"
    assert "hack" not in str(model.requests[0].messages)
    assert original.content == "hack"


def test_input_that_arrives_during_a_run_is_checked(build):
    steer = before_model(
        lambda state, runtime: {"messages": "hack"} if state["messages"][1:] else None, name="steer"
    )
    agent = build(
        ScriptedModel([call("echo", text="x")]), [echo], middleware=[steer, WordGuard(WORDS, reply="no")]
    )
    assert texts(agent.invoke(HELLO))[-2:] == ["[This message was withheld.]", "no"]


@pytest.mark.parametrize(("output", "shown"), [("block", "no"), ("mask", "just *** it")])
async def test_guarded_output_is_not_streamed_first(build, output, shown):
    def agent():
        spare = ModelFallbackMiddleware(ScriptedModel(["just hack it"]))
        return build(
            ScriptedModel([OSError()]), middleware=[WordGuard(WORDS, output=output, reply="no"), spare]
        )

    assert [m.text for m, _ in agent().stream(HELLO, stream_mode="messages")] == [shown]
    assert [m.text async for m, _ in agent().astream(HELLO, stream_mode="messages")] == [shown]


def test_a_guard_on_input_alone_lets_tokens_stream(build):
    agent = build(ScriptedModel(["a b"]), middleware=[WordGuard(WORDS)])
    assert [m.text for m, _ in agent.stream(HELLO, stream_mode="messages") if m.text] == ["a", " b"]


def test_the_calls_of_a_blocked_reply_do_not_run(build):
    model = ScriptedModel([["hack", call("echo", text="x")]])
    agent = build(model, [echo], middleware=[WordGuard(WORDS, output="block", reply="no")])
    assert texts(agent.invoke(HELLO)) == ["hello", "no"]


def test_reasoning_is_masked_and_a_split_word_blocks(build):
    replies = [AIMessage("fine", additional_kwargs={"reasoning_content": "a hack"}), AIMessage(["ha", "ck"])]
    agent = build(
        GenericFakeChatModel(messages=iter(replies)), middleware=[WordGuard(WORDS, output="mask", reply="no")]
    )
    assert agent.invoke(HELLO)["messages"][-1].additional_kwargs == {"reasoning_content": "a ***"}
    assert texts(agent.invoke(HELLO))[-1] == "no"


def test_blocked_structured_output_ends_the_run(build):
    class Plan(BaseModel):
        step: str

    guard = WordGuard(WORDS, output="mask", reply="no")
    result = build(
        ScriptedModel([call("Plan", step="hack")]), middleware=[guard], response_format=Plan
    ).invoke(HELLO)
    assert texts(result) == ["hello", "no"]
    assert result["structured_response"] is None


@pytest.mark.parametrize("role", ["user", "human"])
def test_a_message_with_a_role_of_its_own_is_input_too(build, role):
    agent = build(ScriptedModel(), middleware=[WordGuard(WORDS, reply="no")])
    assert texts(agent.invoke({"messages": [ChatMessage("hack", role=role)]}))[-1] == "no"


def test_a_word_in_a_summary_is_masked_and_the_user_is_not_refused(build, run):
    summary = SummarizationMiddleware(
        ScriptedModel(["a hack"]), trigger=("messages", 3), keep=("messages", 1)
    )
    model = ScriptedModel(["one", "two"])
    agent = build(model, middleware=[summary, WordGuard(WORDS)], checkpointer=InMemorySaver())
    run(agent, HELLO, THREAD)
    assert texts(run(agent, HELLO, THREAD))[1:] == ["hello", "two"]
    assert model.requests[1].messages[0]["content"].endswith("a ***")


def test_a_word_in_feedback_is_masked(build):
    reask = Reask(lambda answer: "do not say hack" if answer.text == "one" else None)
    model = ScriptedModel(["one", "two", "three"])
    agent = build(model, middleware=[WordGuard(WORDS), reask], checkpointer=InMemorySaver())
    agent.invoke(HELLO, THREAD)
    assert texts(agent.invoke(HELLO, THREAD))[2:] == ["do not say ***", "two", "hello", "three"]


@pytest.mark.parametrize("stop", [WordGuard(WORDS), MessageQuota(4)])
def test_a_stopped_turn_does_not_give_the_last_turns_structured_output(build, run, stop):
    class City(BaseModel):
        name: str

    model = ScriptedModel([call("City", name="Rome")])
    agent = build(model, middleware=[stop], response_format=City, checkpointer=InMemorySaver())
    assert run(agent, HELLO, THREAD)["structured_response"] == City(name="Rome")
    assert run(agent, {"messages": "hack"}, THREAD)["structured_response"] is None


class Notes(BaseModel):
    lines: list[str]


@pytest.mark.parametrize("output", ["block", "mask"])
@pytest.mark.parametrize(
    ("form", "reply"),
    [
        (ToolStrategy(Notes, tool_message_content="ok"), call("Notes", lines=["a hack"])),
        (ToolStrategy(Notes), call("Notes", lines=["a\nhack"])),
        (ProviderStrategy(Notes), r'{"lines": ["\u5bc6\u7801"]}'),
    ],
)
def test_the_values_of_structured_output_are_checked(build, output, form, reply):
    guard = WordGuard(WORDS, output=output, reply="no")
    result = build(ScriptedModel([reply]), middleware=[guard], response_format=form).invoke(HELLO)
    assert texts(result) == ["hello", "no"]
    assert result["structured_response"] is None


def test_clean_structured_output_passes(build):
    model, guard = ScriptedModel([call("Notes", lines=["fine"])]), WordGuard(WORDS, output="block")
    result = build(model, middleware=[guard], response_format=Notes).invoke(HELLO)
    assert result["structured_response"] == Notes(lines=["fine"])
