"""Reading a call's arguments: mend what has one reading, refuse the rest."""

from toolwire.arguments.finish import ended_normally
from toolwire.arguments.literals import CutOff, Unreadable
from toolwire.arguments.reading import read_arguments, read_value
from toolwire.arguments.schema import fit_to_schema, schema_types

__all__ = [
    "CutOff",
    "Unreadable",
    "ended_normally",
    "fit_to_schema",
    "read_arguments",
    "read_value",
    "schema_types",
]
