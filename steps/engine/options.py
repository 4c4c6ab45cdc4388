"""Options that control how a project is built, not what is built. ``config.options`` reads them."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ..errors import Error

OPTIONS_FILE = "bitkiln.yaml"
SIZE_UNITS = {prefix + "b": 1000**power for power, prefix in enumerate(["", "k", "m", "g", "t"])}
SIZE_UNITS |= {prefix + "ib": 1024**power for power, prefix in enumerate("kmgt", 1)}
TIME_UNITS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}

Seconds = Annotated[float, Meta(gt=0, le=1e6)]


class BuildOptions(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The fields are the keys of bitkiln.yaml. They are sent to workers, so none of them holds a secret."""

    shared: str | None = None
    endpoint: str | None = None
    region: str = "us-east-1"
    credentials: str | None = None
    profile: str = "default"
    trust: tuple[str, ...] = ()
    timeout: Seconds = 10
    cache_size: str = "10 GB"
    reuse: Literal["allow", "require", "compare"] = "allow"
    scheduler: str | None = None
    queue_timeout: Seconds = 600


def parse_size(text: str) -> int:
    """Return the number of bytes in ``text``, such as "500 MB"."""
    return _parse_quantity(text, SIZE_UNITS, "500 MB")


def parse_duration(text: str) -> int:
    """Return the number of seconds in ``text``, such as "12h"."""
    return _parse_quantity(text, TIME_UNITS, "12h or 30d")


def _parse_quantity(text: str, units: Mapping[str, int], example: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*) *([a-z]+)", text.strip().lower())
    if not match or match[2] not in units:
        raise Error(f"invalid value {text!r}: expected a number with a unit, such as {example}.")
    return int(float(match[1]) * units[match[2]])
