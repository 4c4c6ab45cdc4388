"""The table of converter functions for TFLite's builtin operators."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Converter(NamedTuple):
    """A ``function(builder, output, *inputs, **options)``, whose parameters are the options that it supports.

    The function returns the result as an operand of the builder, or as an array if it is constant. The caller reshapes
    the result to the shape of ``output``.
    """

    function: Callable[..., Any]
    dtypes: tuple[str, ...]  # the supported types of the first output
    note: str  # its limits, for docs/operators.md


OPERATORS: dict[str, Converter] = {}


def register_operator[F: Callable[..., Any]](
    *op_types: str, dtypes: tuple[str, ...] = ("int8", "float32"), note: str = ""
) -> Callable[[F], F]:
    """Return a decorator that registers a function as the converter for each of ``op_types``."""

    def register_function(function: F) -> F:
        OPERATORS.update(dict.fromkeys(op_types, Converter(function, dtypes, note)))
        return function

    return register_function
