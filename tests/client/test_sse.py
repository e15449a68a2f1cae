import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolwire import LimitError, Limits
from toolwire.core.protocols.events import EventReader

PIECES = [
    "data:",
    "data: ",
    "data",
    "event: error",
    "id: 1",
    ": ping",
    "{}",
    "é\u2028\x0b\x85",
    " ",
    "\n",
    "\r",
    "\r\n",
]


def read(pieces, limits=None):
    reader = EventReader(limits or Limits())
    return [event for piece in pieces for event in reader.feed(piece)]


@given(st.lists(st.sampled_from(PIECES + ["\n"] * 3), max_size=30), st.booleans(), st.integers(1, 9))
def test_any_split_gives_the_data_that_httpx2_reads(parts, marked, size):
    body = ("".join(parts) + "\n\n").encode("utf-8-sig" if marked else "utf-8")
    headers = {"content-type": "text/event-stream; charset=utf-8-sig"}
    response = httpx2.Response(200, headers=headers, content=body, request=httpx2.Request("POST", "/"))
    expected = [event.data for event in httpx2.EventSource(response) if event.data]
    events = read(body[at : at + size] for at in range(0, len(body), size))
    assert [data.decode() for _, data in events if data] == expected


def test_an_event_keeps_its_type_to_itself_and_counts_only_once_it_has_ended():
    assert read([b"event: error\ndata: a\n\ndata: b\n\ndata: c\n"]) == [(b"error", b"a"), (b"", b"b")]


@pytest.mark.parametrize("pieces", [[b"data: " + b"x" * 99 + b"\n\n"], [b"x" * 9] * 9, [b"data:\n"] * 99])
def test_an_event_past_the_limit_is_refused_however_it_grows(pieces):
    with pytest.raises(LimitError, match="event_bytes"):
        read(pieces, Limits(event_bytes=50))
