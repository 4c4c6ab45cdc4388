"""Matches the named columns of a CSV file or a DataFrame to the elements of a model's inputs."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from ..errors import Error, format_suggestion
from ..ir.network import Port


def count_elements(ports: Sequence[Port]) -> int:
    """Return the total number of elements in one sample of ``ports``."""
    return sum(math.prod(port.shape) for port in ports)


def is_default_header(header: Sequence[str]) -> bool:
    """Return whether ``header`` is 0, 1, 2 and so on, which pandas assigns to unnamed columns."""
    return all(name == str(index) for index, name in enumerate(header))


def match_columns(header: Sequence[str], ports: Sequence[Port]) -> list[int]:
    """Return the index in ``header`` of each element of each input in ``ports``.

    The names in ``Port.columns`` take precedence, then the inputs' names, then the columns' positions.
    """
    expected_names = [name for port in ports for name in port.columns]
    is_case_insensitive = len({name.casefold() for name in expected_names}) == len(expected_names)
    normalize_name = str.casefold if is_case_insensitive else str
    names = [normalize_name(name) for name in header]
    name_counts = Counter(names)
    unmatched_names = [name for name in expected_names if name_counts[normalize_name(name)] != 1]
    if expected_names and not unmatched_names:
        indices = {name: index for index, name in enumerate(names)}
        return [indices[normalize_name(name)] for name in expected_names]

    element_count = count_elements(ports)
    has_names = not is_default_header(header)
    if has_names and len(header) == element_count and (order := _match_input_names(header, ports)):
        return order
    if has_names and unmatched_names:
        name = unmatched_names[0]
        if count := name_counts[normalize_name(name)]:
            raise Error(f"column {name!r} occurs {count} times. Remove the duplicates.")
        unused_names = sorted(set(header) - set(expected_names))
        remedy = format_suggestion(name, unused_names) if unused_names else "Add that column."
        raise Error(f"column {name!r} of the design's `data` is missing. {remedy}")
    if len(header) != element_count:
        hint = " If one column contains labels, name it `label`." if len(header) == element_count + 1 else ""
        raise Error(f"the rows have {len(header)} values, but a sample of the model has {element_count}.{hint}")
    _require_ascending_numbers(header)
    return list(range(element_count))


def _match_input_names(header: Sequence[str], ports: Sequence[Port]) -> list[int] | None:
    """Return the column order if every column is named after an input, as in `age` or `hits_3`."""

    def find_port_index(name: str) -> int:
        matches = [port for port in ports if re.fullmatch(rf"{re.escape(port.name)}[\W\d_]*", name, re.IGNORECASE)]
        best_match = max(matches, key=lambda port: (len(port.name), name.startswith(port.name)), default=None)
        return ports.index(best_match) if best_match else -1

    actual_ports = list(map(find_port_index, header))
    expected_ports = [index for index, port in enumerate(ports) for _ in range(math.prod(port.shape))]
    if sorted(actual_ports) == expected_ports:
        subscripts = [list(map(int, re.findall(r"\d+", name))) for name in header]
        return sorted(range(len(header)), key=lambda column: (actual_ports[column], subscripts[column]))
    for name, actual, expected in zip(header, actual_ports, expected_ports, strict=True):
        # x0, x1, ... may be generic column names that do not refer to an input named x.
        if actual not in (-1, expected) and not re.fullmatch(r"x\d+", name, re.IGNORECASE):
            raise Error(
                f"column {name!r} is at a position that belongs to input {ports[expected].name!r}. "
                f"Name every column after its input, or order the columns as {[port.name for port in ports]}."
            )
    return None


def _require_ascending_numbers(header: Sequence[str]) -> None:
    """Raise Error for a ``header`` such as f2, f0, f1, since the model may have been trained on either order."""
    matches = [match for name in header if (match := re.fullmatch(r"(\D*)(\d+)(\D*)", name))]
    if len(matches) == len(header) and len({match.group(1, 3) for match in matches}) == 1:
        numbers = [int(match[2]) for match in matches]
        ascending = list(range(min(numbers), min(numbers) + len(numbers)))
        if sorted(numbers) == ascending != numbers:
            index = next(index for index, number in enumerate(numbers) if number != ascending[index])
            raise Error(
                f"the columns are numbered, but column {index + 1} is {header[index]!r}, so their order is ambiguous. "
                "Sort them by number, or remove the header if the model takes this order."
            )
