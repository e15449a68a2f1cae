"""The demo's database and tools. The connection reaches them by `ToolRuntime`, unseen by the model."""

import sqlite3
from dataclasses import dataclass
from typing import Any

from langchain_core.tools import tool
from langgraph.prebuilt import ToolRuntime

_ROWS = """
CREATE TABLE products (name TEXT PRIMARY KEY, price_euros INTEGER, in_stock INTEGER);
INSERT INTO products VALUES ('kettle', 34, 57), ('lamp', 49, 8), ('tent', 215, 13), ('backpack', 72, 96);
CREATE TABLE orders (number INTEGER PRIMARY KEY, product TEXT, quantity INTEGER, city TEXT, status TEXT);
INSERT INTO orders VALUES
    (1041, 'kettle', 2, 'Porto', 'delivered'),
    (1042, 'tent', 1, 'Tallinn', 'shipped'),
    (1043, 'lamp', 6, 'Chengdu', 'cancelled'),
    (1044, 'backpack', 3, 'Nairobi', 'packed'),
    (1045, 'lamp', 4, 'Osaka', 'shipped');
"""


@dataclass
class Shop:
    database: sqlite3.Connection

    @classmethod
    def open(cls) -> "Shop":
        # Tools run in threads, which must not share cached statements.
        database = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
        database.row_factory = sqlite3.Row
        database.executescript(_ROWS)
        return cls(database)

    def find(self, query: str, value: object) -> dict[str, Any] | None:
        row = self.database.execute(query, (value,)).fetchone()
        return dict(row) if row else None


@tool
def get_order(number: int, runtime: ToolRuntime[Shop]) -> dict[str, Any] | str:
    """Look up an order by its number: product, quantity, city and status."""
    return (
        runtime.context.find("SELECT * FROM orders WHERE number = ?", number)
        or f"There is no order {number}."
    )


@tool
def get_product(name: str, runtime: ToolRuntime[Shop]) -> dict[str, Any] | str:
    """Look up a product by its name: price and how many are in stock."""
    found = runtime.context.find("SELECT * FROM products WHERE instr(lower(?), name)", name)
    return found or f"There is no product {name!r}."


TOOLS = [get_order, get_product]
