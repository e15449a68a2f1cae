"""Reading a call's arguments: repair what has one reading, refuse the rest."""

from toolwire.arguments.fitting import fit_arguments
from toolwire.arguments.literals import CutOff, Unreadable
from toolwire.arguments.names import bound_name, no_such_tool
from toolwire.arguments.reading import read_arguments, read_value
from toolwire.arguments.schema import (
    MISSING,
    DeclaredKeys,
    fit_to_schema,
    item_schema,
    means_not_given,
    schema_types,
)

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
