"""The ways of spelling a call's arguments. Each grammar is one object that reads, writes and constrains."""

from toolwire.formats.grammars.base import Grammar, NoArguments, Parse, Parsed, PastCall, Surroundings
from toolwire.formats.grammars.elements import Elements
from toolwire.formats.grammars.literals import NOT_A_CALL, JsonArguments, JsonCall, KeyValue, PythonArguments
from toolwire.formats.grammars.tagged import Tagged

__all__ = [
    "NOT_A_CALL",
    "Elements",
    "Grammar",
    "JsonArguments",
    "JsonCall",
    "KeyValue",
    "NoArguments",
    "Parse",
    "Parsed",
    "PastCall",
    "PythonArguments",
    "Surroundings",
    "Tagged",
]
