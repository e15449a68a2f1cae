import runpy
from pathlib import Path

import pytest

from tests.support.streams import call_reply, text_reply
from tests.support.strict import complaints

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run_example(server, monkeypatch, capsys):
    def run(name, *first_replies):
        replies = [*first_replies, call_reply("multiply", {"a": 1234, "b": 5678})]
        server.respond = lambda body: (
            replies.pop(0) if replies else text_reply(body["messages"][-1]["content"])
        )
        for variable, value in {
            "OPENAI_BASE_URL": server.url,
            "OPENAI_API_KEY": "none",
            "MODEL": "m",
        }.items():
            monkeypatch.setenv(variable, value)
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        assert [complaints("openai", body) for body in server.bodies] == [[]] * len(server.bodies)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", ["own_stream", "loop_before", "loop_after"])
def test_each_answers_from_the_tools_result(run_example, name):
    assert run_example(name) == f"{1234 * 5678}\n"


@pytest.mark.parametrize("name", ["own_stream", "loop_after"])
def test_with_toolwire_a_cut_off_call_is_asked_for_again(run_example, name):
    assert run_example(name, call_reply("multiply", '{"a": 1234, "b": 56', "length")) == f"{1234 * 5678}\n"
