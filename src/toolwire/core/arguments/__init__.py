"""Reading a call's arguments: repair what has one reading, refuse the rest."""

from toolwire.core.arguments.reading import CutOff, Unreadable, read_arguments, read_value
from toolwire.core.arguments.repair import bound_name, fit_arguments, fit_to_schema, no_such_tool
from toolwire.core.arguments.schema import MISSING, DeclaredKeys, item_schema, means_not_given, schema_types

__all__ = [
    "MISSING",
    "CutOff",
    "DeclaredKeys",
    "Unreadable",
    "bound_name",
    "fit_arguments",
    "fit_to_schema",
    "item_schema",
    "means_not_given",
    "no_such_tool",
    "read_arguments",
    "read_value",
    "schema_types",
]
