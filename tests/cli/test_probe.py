import os

import pytest

from tests.support.agents import booking_tool, tool_loop
from tests.support.server import json_answer
from tests.support.streams import delta, entry, part, text_reply
from toolwire import ChatToolwire, Provider

USAGE = {"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}}


def wanted(body):
    """The calls that a good model would make now."""
    said = str(body["messages"])
    if "4 degrees" in said or "booked" in said:
        return []
    if "Book" in said:
        return [("book", '{"room": "A"}')]
    cities = [city for city in ("Oslo", "Lima") if city in said or body.get("tool_choice") == "required"]
    return [("get_weather", f'{{"city": "{city}"}}') for city in cities]


def native(body):
    calls = [part(at, f"c{at}", *call) for at, call in enumerate(wanted(body))]
    return [delta(reasoning_content="Hm."), *(calls or [delta(content="Done.")]), delta("stop"), USAGE]


def leaking(body):
    calls = (
        f'<tool_call>\n{{"name": "{name}", "arguments": {args}}}\n</tool_call>' for name, args in wanted(body)
    )
    return text_reply("\n".join(calls) or "Done.")


def refusing(word):
    def respond(body):
        return (
            json_answer({"error": {"message": f"{word} is not allowed"}}, 400)
            if word in str(body)
            else native(body)
        )

    return respond


def without_streaming(body):
    if body.get("stream"):
        return json_answer({"error": {"message": "Tools cannot be used with stream"}}, 400)
    calls = [entry(at, f"c{at}", *call) for at, call in enumerate(wanted(body))]
    message = {"tool_calls": calls} if calls else {"content": "Done."}
    return json_answer({"choices": [{"message": message, "finish_reason": "stop"}]})


def small_context(body):
    refusal = json_answer({"error": {"message": "This model's maximum context length is 2048 tokens"}}, 400)
    return refusal if "max_tokens" in body else native(body)


def without_tools(body):
    return (
        json_answer({"error": {"message": "m does not support tools"}}, 400)
        if "tools" in body
        else leaking(body)
    )


@pytest.mark.parametrize(
    ("respond", "found"),
    [
        (native, {"native_calls": True, "parallel_calls": True, "forced_choice": True, "usage": True}),
        (native, {"reasoning_field": "reasoning_content", "reasoning_accepted_back": True}),
        (leaking, {"native_calls": False, "leaked_format": "hermes", "usage": False}),
        (without_tools, {"native_calls": False, "prompted_format": "hermes"}),
        (refusing("reasoning_content"), {"reasoning_accepted_back": False}),
        (refusing("tool_choice"), {"forced_choice": False}),
        (refusing("stream_options"), {"native_calls": True}),
        (refusing("max_tokens"), {"native_calls": True}),
        (small_context, {"native_calls": True}),
        (without_streaming, {"native_calls": True}),
    ],
)
def test_the_findings_are_right_and_the_line_works(toolwire, server, respond, found):
    server.respond = respond
    report = toolwire("probe", server.url, "m", "--json").json
    assert {name: report[name] for name in found} == found
    assert len(server.bodies) <= 6
    model = eval(report["line"], {"ChatToolwire": ChatToolwire, "Provider": Provider, "os": os})
    ran = []
    state = tool_loop(model, [booking_tool(ran)]).invoke({"messages": ["Book A."]})
    assert ran == [("A", 1)]
    assert state["messages"][-1].text == "Done."


def test_the_table_ends_in_the_line_and_never_shows_the_key(toolwire, server, monkeypatch):
    server.respond = native
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    shown = toolwire("probe", server.url, "m", "--key-env", "MY_KEY").out
    assert "reasoning accepted back" in shown
    assert shown.endswith(f'ChatToolwire(model="m", base_url="{server.url}", api_key=os.environ["MY_KEY"])\n')
    assert server.headers[0]["authorization"] == "Bearer sk-very-secret"


def test_a_model_that_never_calls_gives_no_line(toolwire, server):
    server.respond = lambda body: text_reply("No.")
    result = toolwire("probe", server.url, "m", "--json")
    assert result.code == 1
    assert result.json["line"] is None


def test_a_self_hosted_models_profile_is_reported(toolwire, server, monkeypatch):
    documents = {
        "/props": {},
        "/api/show": {"model_info": {"general.architecture": "a", "a.context_length": 32768}},
        "/api/ps": {"models": [{"name": "m:latest", "context_length": 4096}]},
    }
    monkeypatch.setattr(
        "toolwire.client.http.Transport.fetch", lambda _, sent, loop: documents.get(sent.path)
    )
    server.respond = native
    report = toolwire("probe", server.url, "m", "--json").json
    assert report["profile"] == {"max_input_tokens": 32768}
