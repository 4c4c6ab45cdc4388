"""Writes Markdown in which names and messages are escaped."""

import re
from collections.abc import Iterable, Sequence

# Markup characters, and underscores except inside a word, where they do not start or end emphasis.
_MARKUP = r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])"


def escape_markdown(text: str) -> str:
    """Return ``text`` on one line, with a backslash before each markup character."""
    return re.sub(_MARKUP, r"\\\g<0>", " ".join(text.split()))


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table of ``header`` and ``rows``, with every cell escaped."""
    return "".join(f"| {' | '.join(map(escape_markdown, row))} |\n" for row in (header, ["---"] * len(header), *rows))
