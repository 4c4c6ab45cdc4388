"""The tables of converter functions, and the binding of a Keras configuration to a converter's parameters."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...errors import require

# Configuration keys that affect only training, or only how Keras constructs a layer.
IGNORED_KEYS = re.compile(
    r"(.*_)?(initializer|regularizer|constraint|range|dropout|momentum)|name|trainable|seed|dtype|input_dim"
    r"|(batch_)?input_shape|var_name|use_(ste|variables|stochastic_rounding)"
)


class Converter(NamedTuple):
    """A ``function(builder, *inputs, **config)``, whose parameters are the configuration keys that it supports."""

    function: Callable[..., Any]
    note: str  # its limits, for docs/operators.md


LAYERS: dict[str, Converter] = {}  # by class name
QUANTIZERS: dict[str, Converter] = {}  # by QKeras name
# By name in lower case and without underscores, which is the same for Keras's classes and TensorFlow's functions.
OPERATIONS: dict[str, Converter] = {}


def _register_converter[F: Callable[..., Any]](
    table: dict[str, Converter], *names: str, note: str = ""
) -> Callable[[F], F]:
    """Return a decorator that adds a function to ``table`` under each of ``names``."""

    def register_function(function: F) -> F:
        table.update(dict.fromkeys(names, Converter(function, note)))
        return function

    return register_function


register_layer = partial(_register_converter, LAYERS)
register_quantizer = partial(_register_converter, QUANTIZERS)
register_operation = partial(_register_converter, OPERATIONS)


def call_converter(function: Callable[..., Any], arguments: Sequence[Any], config: Mapping[str, Any]) -> Any:
    """Return ``function(*arguments, **config)``, raising Error for a key that ``function`` has no parameter for.

    An unknown key is ignored if its value is None or False: it may be a disabled feature of a newer Keras.
    """
    parameters = inspect.signature(function).parameters
    keywords = {key: value for key, value in config.items() if not IGNORED_KEYS.fullmatch(key)}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for key in keywords.keys() - parameters.keys():
            value = keywords.pop(key)
            require(value is None or value is False, key, value)
    return function(*arguments, **keywords)
