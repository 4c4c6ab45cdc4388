"""The exception that users see, and helpers that build its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NoReturn

MAX_LISTED_CHOICES = 20


class Error(Exception):
    """An error in a user's model, settings, data or tools."""

    __module__ = "bitkiln"


@contextmanager
def error_context(subject: object) -> Iterator[None]:
    """Prefix the message of any Error raised in the block with ``subject``: a file, a key or a node."""
    try:
        yield
    except Error as error:
        raise Error(f"{subject}: {error}") from None


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the closest match to ``word`` in ``choices``, or lists them if none is close."""
    from difflib import get_close_matches

    choices_by_key = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(word.casefold(), choices_by_key, n=1):
        return f"Did you mean {choices_by_key[matches[0]]!r}?"
    names = list(choices_by_key.values())
    if not names:
        return "There are no valid choices."
    ellipsis = ", ..." if len(names) > MAX_LISTED_CHOICES else ""
    return f"Choose from: {', '.join(names[:MAX_LISTED_CHOICES])}{ellipsis}."


def require(condition: object, name: str, value: object, remedy: str = "Export the model without it.") -> None:
    """Unless ``condition`` is true, raise Error saying that the attribute ``name`` does not support ``value``."""
    if not condition:
        python_value = value.tolist() if hasattr(value, "tolist") else value  # a null build must not import numpy
        raise Error(f"{name}={python_value!r} is not supported. {remedy}")


def assert_never(value: NoReturn) -> NoReturn:
    """Mark the end of an exhaustive match, like ``typing.assert_never``, which Python 3.10 lacks."""
    raise AssertionError(f"internal error: no case handles a value of type {type(value).__name__}")
