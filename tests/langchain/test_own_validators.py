"""A Pydantic tool has the last word on its arguments, and its own message reaches the model."""

from typing import Annotated

import pytest
from langchain_core.tools import StructuredTool
from pydantic import BaseModel, Field, field_validator, model_validator

from tests.support.streams import call_reply, made, mock_model


class Row(BaseModel):
    table: str


class Query(BaseModel):
    query: str = ""
    rows: list[Row] = []
    seats: Annotated[int, Field(le=2)] = 1

    @model_validator(mode="before")
    @classmethod
    def old_name(cls, data):
        return {**data, "query": data["q"]} if "q" in data else data

    @field_validator("seats", mode="before")
    @classmethod
    def no_coach(cls, seats):
        if seats > 40:
            raise ValueError("Book a coach.")
        return seats


def reply_to(args, **settings):
    search = StructuredTool(
        name="f", description="Search.", args_schema=Query, func=lambda **_: "", **settings
    )
    return mock_model(call_reply("f", args), reask=0).bind_tools([search]).invoke("Go")


def test_an_old_name_that_a_validator_reads_passes():
    assert made(reply_to({"q": "a"})) == [("f", {"q": "a"})]


@pytest.mark.parametrize("args", [{"q": "a", "limit": 1}, {"rows": [{"table": "t", "limit": 1}]}])
def test_a_key_that_the_tool_would_drop_is_invalid_at_any_depth(args):
    assert "limit" in reply_to(args).invalid_tool_calls[0]["error"]


@pytest.mark.parametrize(
    ("seats", "handler", "said"),
    [
        (5, "Ask the desk.", "Ask the desk."),
        (5, lambda error: error.title, "Query"),
        (50, False, "Book a coach."),
    ],
)
def test_the_tools_own_message_is_in_the_reason(seats, handler, said):
    reason = reply_to({"seats": seats}, handle_validation_error=handler).invalid_tool_calls[0]["error"]
    assert said in reason
    assert "at most 2" in reason
