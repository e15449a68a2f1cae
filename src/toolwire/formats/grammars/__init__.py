"""The ways of spelling a call's arguments. Each grammar is one object that reads, writes and constrains."""

from toolwire.formats.grammars.base import Grammar, NoArguments, Parse, Parsed, PastCall, Surroundings
from toolwire.formats.grammars.elements import Elements
from toolwire.formats.grammars.json_objects import NOT_A_CALL, JsonArguments, JsonCall
from toolwire.formats.grammars.key_value import KeyValue
from toolwire.formats.grammars.python import PythonArguments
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
