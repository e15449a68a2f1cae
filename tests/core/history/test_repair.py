import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage, ToolMessage

from tests.support.strict import RULES, complaints
from toolwire import Provider, UsageError, to_openai
from toolwire.core.providers import PROVIDERS, for_model, provider_at


def asks(*ids, **fields):
    return AIMessage("", tool_calls=[{"id": id, "name": "book", "args": {}} for id in ids], **fields)


def answers(id, text="ok"):
    return ToolMessage(text, tool_call_id=id)


def repaired(history, provider=None):
    repairs = []
    sent = to_openai(history, provider, on_repair=repairs.append)
    return sent, [(repair.kind, repair.position) for repair in repairs]


def test_results_end_up_behind_their_calls_in_order():
    history = [answers("x"), asks("a", "b", "c"), answers("b", "B"), "stop", answers("a", "A"), answers("a")]
    sent, repairs = repaired(history)
    assert [message["content"][:9] for message in sent[2:-1]] == ["A", "B", "No result", "stop"]
    assert [sent[0]["role"], sent[-1]["role"]] == ["user", "user"]
    assert repairs == [("orphan_result", 0), ("late_result", 4), ("orphan_result", 5), ("unanswered_call", 1)]


def test_a_repeated_id_is_rewritten_on_both_sides_and_answers_its_own_turn():
    sent, _ = repaired([asks("a"), "again", asks("a", "a"), answers("a", "first"), answers("a", "second")])
    ids = [call["id"] for call in sent[3]["tool_calls"]]
    assert sent[1]["content"].startswith("No result")
    assert [(result["tool_call_id"], result["content"]) for result in sent[4:]] == [
        (ids[0], "first"),
        (ids[1], "second"),
    ]
    assert len({"a", *ids}) == 3


def test_system_messages_are_merged_only_where_one_is_allowed():
    history = [SystemMessage("One."), "Hi", ("developer", "Two.")]
    assert repaired(history, "vllm") == (
        [{"role": "system", "content": "One.\n\nTwo."}, {"role": "user", "content": "Hi"}],
        [("system_message", 2)],
    )
    assert [message["role"] for message in to_openai(history, "openai")] == ["system", "user", "developer"]


def test_a_self_hosted_models_template_adds_its_rules():
    history = ["a", "b", asks("long-id-of-another"), answers("long-id-of-another")]
    assert (
        to_openai(history, for_model(PROVIDERS["vllm"], "moonshotai/Kimi-K2.5"))[-1]["tool_call_id"]
        == "functions.book:0"
    )
    assert to_openai(history, for_model(PROVIDERS["vllm"], "google/gemma-3-4b-it"))[0]["content"] == "a\n\nb"
    own = Provider.named("vllm", id_rule="short")
    assert for_model(own, "Kimi-K2") == own


def test_any_field_of_a_provider_can_be_overridden():
    thought = [AIMessage("Hi", additional_kwargs={"reasoning_content": "hm"})]
    assert to_openai(thought, "groq") == [{"role": "assistant", "content": "Hi"}]
    assert to_openai(thought, Provider.named("groq", reasoning_field="thought"))[0]["thought"] == "hm"
    with pytest.raises(UsageError, match="deepseek"):
        to_openai(thought, "deep-seek")
    with pytest.raises(UsageError, match="id_rule"):
        Provider(id_rule="eight")


@pytest.mark.parametrize(
    ("address", "name"),
    [
        *((provider.base_url, name) for name, provider in PROVIDERS.items() if provider.base_url),
        ("https://API.DeepSeek.com", "deepseek"),
        ("https://team.openai.azure.com/openai/v1", "azure"),
        ("https://open.bigmodel.cn/api/paas/v4", "zhipu"),
        ("http://127.0.0.1:11434/v1", "ollama"),
        ("https://api.deepseek.com.other.test/v1", "openai-compatible"),
        ("https://api.openai.com@other.test/v1", "openai-compatible"),
        ("https://other.test/api.openai.com", "openai-compatible"),
    ],
)
def test_a_provider_is_recognised_by_its_host_alone(address, name):
    assert provider_at(address).name == name


IDS = st.sampled_from(["a", "b", "", "abcdefghi", "functions.book:0", "x" * 70, "ü"])
INVALID = IDS.map(
    lambda id: AIMessage("", invalid_tool_calls=[{"id": id, "name": None, "args": '{"a', "error": None}])
)
MESSAGES = st.one_of(
    st.sampled_from(
        [HumanMessage("Hi"), SystemMessage("Rule"), ("developer", "Rule"), AIMessage("Hello"), AIMessage("")]
    ),
    st.lists(IDS, min_size=1, max_size=3).map(lambda ids: asks(*ids)),
    IDS.map(
        lambda id: asks(
            id, additional_kwargs={"reasoning_content": "hm", "reasoning_details": [{"data": "x"}]}
        )
    ),
    IDS.map(answers),
    INVALID,
)


@settings(max_examples=150)
@given(st.lists(MESSAGES, max_size=12))
def test_any_trimmed_interrupted_or_shuffled_history_is_accepted_everywhere(history):
    before = copy.deepcopy(history)
    for provider in RULES:
        sent = to_openai(history, provider)
        assert complaints(provider, {"messages": sent}) == []
        assert to_openai(history, provider) == sent
        # A prompt cache keeps hitting as the conversation goes on.
        # A result without its call joins the user's turn that follows it.
        kept = sent[:-1] if sent and "no longer shown" in str(sent[-1]["content"]) else sent
        assert to_openai([*history, "More", asks("a"), answers("a")], provider)[: len(kept)] == kept
    assert history == before


def test_the_strict_rules_do_refuse():
    unrepaired = [{"role": "tool", "tool_call_id": "a", "content": ""}]
    assert set(RULES) == set(PROVIDERS)
    assert all(complaints(provider, {"messages": unrepaired}) for provider in RULES)
    foreign = {"messages": to_openai([asks("a"), answers("a"), "Hi", SystemMessage("Rule")])}
    refusing = {provider for provider in RULES if complaints(provider, foreign)}
    assert refusing == {"deepseek", "moonshot", "gemini", "mistral", "vllm", "sglang", "ollama"}


LEGACY_CALL = {"name": "book", "arguments": '{"room": "a"}'}


@pytest.mark.parametrize("provider", ["openai", "deepseek", "mistral"])
@pytest.mark.parametrize(
    "turn",
    [
        {"role": "assistant", "content": None, "function_call": LEGACY_CALL},
        AIMessage("", additional_kwargs={"function_call": LEGACY_CALL}),
    ],
)
def test_a_legacy_call_and_its_result_go_out_as_a_tool_call(provider, turn):
    result = {"role": "function", "name": "book", "content": "booked"}
    _, asked, answered = to_openai(["Go", turn, result], provider)
    [call] = asked["tool_calls"]
    assert call["function"] == LEGACY_CALL
    assert bool(call["id"]) is True
    assert answered == {"role": "tool", "tool_call_id": call["id"], "content": "booked"}


@pytest.mark.parametrize("provider", [None, "openai"])
def test_a_call_that_is_repeated_in_the_legacy_field_goes_out_once(provider):
    asked, _ = to_openai(
        [asks("a", additional_kwargs={"function_call": LEGACY_CALL}), answers("a")], provider
    )
    assert len(asked["tool_calls"]) == 1
    assert ("function_call" in asked) is False
