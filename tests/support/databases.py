import sqlite3
from contextlib import closing

import pytest


def execute(database, statement):
    is_postgres = database.startswith("postgres")
    connect = pytest.importorskip("psycopg").connect if is_postgres else sqlite3.connect
    with closing(connect(database)) as connection:
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else []
        connection.commit()
    return rows
