"""Tools in toolwire's prompt beside tools in the server's own template, on a real model.

    python -m benchmarks.prompted BASE_URL MODEL_WITHOUT_TOOLS MODEL_WITH_TOOLS

Each task names the calls that its first reply should make. The expected calls are model-labelled.
"""

import sys

from benchmarks.measure import Row, show
from toolwire import ChatToolwire, format_for


def find_book(title: str):
    """Look up a book in the library's catalogue."""


def renew_loan(card: int, weeks: int):
    """Extend the loan on a library card."""


def opening_hours():
    """The library's opening hours."""


def reserve_room(room: str, people: int, projector: bool = False):
    """Reserve a study room."""


TASKS = {
    "Do you have Middlemarch?": [("find_book", {"title": "Middlemarch"})],
    "Look up the book Dune.": [("find_book", {"title": "Dune"})],
    "Renew card 7714 for 2 weeks.": [("renew_loan", {"card": 7714, "weeks": 2})],
    "I need three more weeks on card 52.": [("renew_loan", {"card": 52, "weeks": 3})],
    "When is the library open?": [("opening_hours", {})],
    "Reserve room B for 4 people, with a projector.": [
        ("reserve_room", {"room": "B", "people": 4, "projector": True})
    ],
    "Find Emma and find Ulysses.": [("find_book", {"title": "Emma"}), ("find_book", {"title": "Ulysses"})],
    "Good morning!": [],
    "What is the capital of France?": [],
    "Thanks, that is all.": [],
}


def right_replies(**settings):
    model = ChatToolwire(api_key="none", temperature=0, max_tokens=120, **settings)
    bound = model.bind_tools([find_book, renew_loan, opening_hours, reserve_room])
    replies = {question: bound.invoke(question) for question in TASKS}
    return sum(
        [(call["name"], call["args"]) for call in reply.tool_calls] == TASKS[question]
        and not reply.invalid_tool_calls
        for question, reply in replies.items()
    )


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    url, without_tools, with_tools = sys.argv[1:]
    prompted = right_replies(base_url=url, model=without_tools, format=format_for(without_tools) or "hermes")
    native = right_replies(base_url=url, model=with_tools)
    show([Row("first replies", f"right of {len(TASKS)}", prompted, {"the server's template": native})])
