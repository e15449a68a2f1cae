"""Ten questions to the demo's agent on the real model: `python -m benchmarks.demo [MODEL]`. Slow."""

import asyncio
import re
import sys

from toolwire import ChatToolwire, ToolwireError
from toolwire.cli.demo import Shop, plain_graph

# Each answer has to hold the value that its query finds.
QUESTIONS = {
    "Which city is order 1042 going to?": "SELECT city FROM orders WHERE number = 1042",
    "What is the status of order 1043?": "SELECT status FROM orders WHERE number = 1043",
    "What product is in order 1044?": "SELECT product FROM orders WHERE number = 1044",
    "How many items were ordered in order 1045?": "SELECT quantity FROM orders WHERE number = 1045",
    "Where was order 1041 sent?": "SELECT city FROM orders WHERE number = 1041",
    "How much does the tent cost?": "SELECT price_euros FROM products WHERE name = 'tent'",
    "How many kettles are in stock?": "SELECT in_stock FROM products WHERE name = 'kettle'",
    "What's the price of a backpack?": "SELECT price_euros FROM products WHERE name = 'backpack'",
    "I need lamps. How many do you have left?": "SELECT in_stock FROM products WHERE name = 'lamp'",
    "What is the price of the product in order 1041?": (
        "SELECT price_euros FROM products JOIN orders ON product = name WHERE number = 1041"
    ),
}


def is_right(question, answer):
    [value] = Shop.open().database.execute(QUESTIONS[question]).fetchone()
    return bool(re.search(rf"\b{value}s?\b", answer, re.IGNORECASE))


async def ask(graph, question):
    try:
        state = await graph.ainvoke({"messages": [("user", question)]}, context=Shop.open())
    except ToolwireError as error:
        return f"({type(error).__name__})"
    return state["messages"][-1].text


def main():
    graph = plain_graph(ChatToolwire.local(*sys.argv[1:2], max_tokens=120))
    right = 0
    for question in QUESTIONS:
        answer = asyncio.run(ask(graph, question))
        right += is_right(question, answer)
        print(f"{'right' if is_right(question, answer) else 'WRONG'}  {question}  {answer!r}", flush=True)
    print(f"{right} of {len(QUESTIONS)} right")


if __name__ == "__main__":
    main()
