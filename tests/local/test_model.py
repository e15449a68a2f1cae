"""`ChatToolwire.local` on the real 135M model, and on tiny random ones for other kinds of cache."""

import asyncio
import signal
import subprocess
import sys
import threading
from typing import Literal

import pytest

pytest.importorskip("llguidance")
pytest.importorskip("transformers")
pytest.importorskip("torch")

import torch
from pydantic import BaseModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from toolwire import ChatToolwire, ToolwireError
from toolwire.local import engine

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Tell me a long story about a fox."
SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": {},
    "gemma3_text": {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


class Order(BaseModel):
    """Order a drink."""

    drink: Literal["tea", "coffee"]
    iced: bool


@pytest.fixture(scope="module")
def model():
    return ChatToolwire.local(NAME, max_tokens=12)


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens that went into each pass of the model."""
    sizes, logits = [], engine.LoadedModel.logits

    def counted(self, tokens, cache):
        sizes.append(len(tokens))
        return logits(self, tokens, cache)

    monkeypatch.setattr(engine.LoadedModel, "logits", counted)
    return sizes


def save_tiny_model(folder, architecture="llama", dtype=torch.float32):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    settings = {
        **SIZES,
        **ARCHITECTURES[architecture],
        "initializer_range": 0.5,
        "tie_word_embeddings": False,
    }
    config = AutoConfig.for_model(architecture, vocab_size=len(tokenizer), num_hidden_layers=2, **settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def cached_tokens(message):
    return message.usage_metadata.get("input_token_details", {}).get("cache_read", 0)


def test_the_next_turn_reads_only_what_is_new_and_says_the_same(model, steps):
    question = [("user", "What is the capital of France?")]
    first = model.invoke(question)
    assert "Paris" in first.content
    history = [*question, first, ("user", "And of Italy?")]
    steps.clear()
    warm = model.invoke(history)
    assert cached_tokens(warm) >= first.usage_metadata["input_tokens"]
    assert steps[0] == warm.usage_metadata["input_tokens"] - cached_tokens(warm)

    cold = ChatToolwire.local(NAME, max_tokens=12).invoke(history)
    assert cached_tokens(cold) == 0
    assert "Rome" in cold.content
    assert warm.content == cold.content


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_folder_works_and_no_kind_of_cache_changes_a_reply(tmp_path, architecture):
    folder = save_tiny_model(tmp_path, architecture)
    warm = ChatToolwire.local(folder, max_tokens=1)
    histories = [["Hi"], ["Hi", ("ai", "Yes?"), STORY], ["Hi", ("ai", "No?"), STORY], ["Hi"]]
    replies = [warm.invoke(history, max_tokens=8 if at else 1) for at, history in enumerate(histories)]
    assert cached_tokens(replies[1])
    for history, reply in zip(histories[1:], replies[1:], strict=True):
        assert reply.content == ChatToolwire.local(folder, max_tokens=8).invoke(history).content != ""


def test_a_cpu_without_16_bit_floats_gets_the_same_scores(tmp_path, monkeypatch):
    folder, scores = str(save_tiny_model(tmp_path, dtype=torch.bfloat16)), []
    for features in ({"avx512_bf16": True}, {}):
        monkeypatch.setattr(torch.cpu, "get_capabilities", features.copy)
        loaded = engine.LoadedModel(folder)
        scores.append(loaded.logits(list(range(40)), loaded.take_cache([])[0]))
    assert torch.cosine_similarity(*scores, dim=0) > 0.99


def test_closing_the_stream_stops_the_model(model, steps):
    stream = model.stream(STORY, max_tokens=200)
    assert next(stream).content
    stream.close()
    assert len(steps) == 1
    again = model.invoke(STORY)
    assert cached_tokens(again) == again.usage_metadata["input_tokens"] - 1


async def test_cancelling_stops_the_model(model, steps):
    before = set(threading.enumerate())
    task = asyncio.create_task(model.ainvoke(STORY, max_tokens=200))
    while not (steps or task.done()):
        await asyncio.sleep(0.001)
    task.cancel()
    taken = len(steps)
    with pytest.raises(asyncio.CancelledError):
        await task
    for thread in set(threading.enumerate()) - before:
        if thread.name.startswith("toolwire"):
            thread.join()
    assert len(steps) <= taken + 2


def test_ctrl_c_inside_the_model_stops_it_and_spoils_no_later_reply(model, steps):
    # A new model has no cache either. A prompt that is read from one can round to other tokens.
    expected = ChatToolwire.local(NAME, max_tokens=12).invoke(STORY).content
    steps.clear()

    def interrupt(module, inputs, output):
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with (
            torch.nn.modules.module.register_module_forward_hook(interrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            model.invoke(STORY, max_tokens=200)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(steps) == 3
    again = model.invoke(STORY)
    assert again.content == expected
    assert cached_tokens(again) == 0


def test_loading_and_replying_print_nothing_when_nobody_watches():
    script = f"import toolwire; print(toolwire.ChatToolwire.local({NAME!r}, max_tokens=3).invoke('Hi').text)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.strip()
    # The hub's client has notices of its own, such as one about asking without a token.
    assert [line for line in done.stderr.splitlines() if "HF Hub" not in line] == []


@pytest.mark.parametrize("name", ["HuggingFaceTB/no-such-model", "qwen3:8b", "./no/such/folder", ".", ""])
def test_a_wrong_name_is_one_line_that_says_what_to_give(name):
    with pytest.raises(ToolwireError, match=r"\A[^\n]*give a hub name[^\n]*\Z"):
        ChatToolwire.local(name).invoke("Hi")


@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_folder_with_damaged_weights_is_one_line_too(tmp_path, damage):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    if damage == "missing":
        weights.unlink()
    else:
        weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(ToolwireError, match=r"\ACannot load the model[^\n]*\Z"):
        ChatToolwire.local(tmp_path).invoke("Hi")


def test_a_forced_call_is_made_and_fits_its_schema(model):
    reply = model.bind_tools([Order], tool_choice="any").invoke("Do not call anything.", max_tokens=60)
    assert reply.tool_calls
    assert all(Order(**call["args"]).model_dump() == call["args"] for call in reply.tool_calls)


def test_structured_output(model):
    assert isinstance(model.with_structured_output(Order, max_tokens=60).invoke("An iced tea."), Order)
    wanted = {"type": "json_schema", "json_schema": {"name": "Order", "schema": Order.model_json_schema()}}
    reply = model.invoke("An iced tea.", response_format=wanted, max_tokens=60)
    assert Order.model_validate_json(reply.content).drink in ("tea", "coffee")


def test_stop_strings_and_the_token_limit(model):
    whole = model.invoke(STORY)
    assert whole.usage_metadata["output_tokens"] == 12
    assert whole.response_metadata["finish_reason"] == "length"
    stop = whole.content[10:18]
    assert model.invoke(STORY, stop=[stop]).content == whole.content.partition(stop)[0].strip()


def test_a_seed_repeats_a_sampled_reply(tmp_path):
    tiny = ChatToolwire.local(save_tiny_model(tmp_path), max_tokens=6, temperature=2, top_p=0.9)
    first, second, other = (tiny.invoke("Hi", seed=seed).content for seed in (1, 1, 2))
    assert first == second != other


def test_a_prompt_beyond_the_context_is_refused_before_it_is_read(model, steps):
    with pytest.raises(ToolwireError, match="the model takes 8,192"):
        model.invoke("fox " * 9000)
    assert steps == []
