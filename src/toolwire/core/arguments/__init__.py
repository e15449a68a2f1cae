"""Reading and validating a call's arguments. Unambiguous mistakes are repaired, and the rest refused."""

from toolwire.core.arguments.reading import CutOff, Unreadable, read_arguments, read_value
from toolwire.core.arguments.repair import fit_arguments, fit_to_schema
from toolwire.core.arguments.schema import MISSING, DeclaredKeys, item_schema, means_not_given, schema_types

__all__ = [
    "MISSING",
    "CutOff",
    "DeclaredKeys",
    "Unreadable",
    "fit_arguments",
    "fit_to_schema",
    "item_schema",
    "means_not_given",
    "read_arguments",
    "read_value",
    "schema_types",
]
