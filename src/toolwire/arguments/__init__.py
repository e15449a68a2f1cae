"""Reading a call's arguments: repair what has one reading, refuse the rest."""

from toolwire.arguments.fitting import fit_call
from toolwire.arguments.literals import CutOff, Unreadable
from toolwire.arguments.names import bound_name
from toolwire.arguments.reading import read_arguments, read_value
from toolwire.arguments.schema import DeclaredKeys, fit_to_schema, item_schema, means_not_given, schema_types

__all__ = [
    "CutOff",
    "DeclaredKeys",
    "Unreadable",
    "bound_name",
    "fit_call",
    "fit_to_schema",
    "item_schema",
    "means_not_given",
    "read_arguments",
    "read_value",
    "schema_types",
]
