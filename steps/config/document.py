"""Parses YAML into typed structures, with error messages that name the key."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.inspect import DictType, StructType, type_info

from ..errors import Error, format_suggestion

# Inspecting a type takes a millisecond, which a null build would otherwise spend on each design.
_get_schema: Callable[[type], object] = cache(type_info)


class ConfigStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """A mapping in a design or board file. Its field names are the YAML keys."""


class _Loader(yaml.SafeLoader):
    """A loader that rejects duplicate keys, and reads every key as a string."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != "tag:yaml.org,2002:merge":
                if key.value in keys:
                    raise Error(f"line {key.start_mark.line + 1}: duplicate key {key.value!r}. Remove one occurrence.")
                keys.add(key.value)
                key.tag = "tag:yaml.org,2002:str"  # a layer or an input may be named `0` or `on`
        return super().construct_mapping(node, deep)


# An empty value loads as "", so that `convert_document` can distinguish it from an explicit null.
_Loader.add_constructor("tag:yaml.org,2002:null", lambda _, node: None if node.value else "")


class _ForeignLoader(_Loader):
    """A loader for other tools' files. A value with a tag such as !keras_model loads as its scalar text, or as None."""


_ForeignLoader.add_constructor("tag:yaml.org,2002:null", lambda *_: None)
_ForeignLoader.add_multi_constructor("", lambda _, tag, node: node.value if isinstance(node, yaml.ScalarNode) else None)


def read_file(path: Path, max_bytes: int | None = None) -> bytes:
    """Return the content of ``path``. Raise Error if it is unreadable or larger than ``max_bytes``."""
    try:
        if max_bytes is not None and path.stat().st_size > max_bytes:
            raise Error(f"{path} is larger than the limit of {max_bytes >> 20} MiB.")
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}.") from None


def parse_yaml(content: bytes, is_foreign: bool = False) -> dict[str, Any]:
    """Return the top-level mapping of ``content``. ``is_foreign`` marks another tool's YAML or JSON."""
    try:
        # JSON is valid YAML, except that it may be indented with tabs.
        document = yaml.load(content.expandtabs(), _ForeignLoader) if is_foreign else yaml.load(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise Error(f"{line}this is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise Error(f"this is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    if document not in (None, "") and not isinstance(document, dict):
        raise Error(f"expected lines of the form `key: value`, but the document has type {type(document).__name__}.")
    return document or {}


def convert_document[T](document: dict[str, Any], struct_type: type[T]) -> T:
    """Return ``document`` as a ``struct_type``, or raise Error with the path of the invalid key."""
    schema = _get_schema(struct_type)
    document = _resolve_empty_values(document, schema, "")
    try:
        # Not strict, because YAML 1.1 reads 1e5 as a string.
        return msgspec.convert(document, struct_type, strict=False)
    except msgspec.ValidationError as error:
        _reject_unknown_names(document, schema, "")
        problem, _, path = str(error).partition(" - at `$.")
        raise Error(f"{path.rstrip('`')}: {problem}." if path else f"{problem}.") from None


def _resolve_empty_values(value: Any, schema: Any, path: str) -> Any:
    """Replace an empty optional mapping by None. Reject other empty values, which would silently disable a setting."""
    alternatives = getattr(schema, "types", [schema])
    if isinstance(value, str) and not value and schema:
        if len(alternatives) > 1 and isinstance(alternatives[0], DictType | StructType):
            return None
        raise Error(f"{path.lstrip('.')} has no value. Set one, or remove it.")
    if isinstance(value, list):
        item_schema = getattr(alternatives[0], "item_type", None)
        return [_resolve_empty_values(item, item_schema, f"{path}[{index}]") for index, item in enumerate(value)]
    if isinstance(value, dict):
        fields = {field.name: field.type for field in getattr(alternatives[0], "fields", ())}
        default = getattr(alternatives[0], "value_type", None)
        return {
            key: _resolve_empty_values(item, fields.get(key, default), f"{path}.{key}") for key, item in value.items()
        }
    return value


def _reject_unknown_names(value: Any, schema: Any, prefix: str) -> None:
    """Raise Error for an unknown key or literal in ``value``, with the valid choices, which msgspec's message omits."""
    alternatives = getattr(schema, "types", [schema])
    literals = [item for each in alternatives for item in getattr(each, "values", ()) if isinstance(item, str)]
    if literals and isinstance(value, str) and value not in literals:
        raise Error(f"{prefix.removesuffix('.')}: {value!r} is not one of {', '.join(literals)}.")
    if not isinstance(value, dict):
        return
    for alternative in alternatives:
        fields = {field.name: field.type for field in getattr(alternative, "fields", ())}
        for key, item in value.items():
            if fields and key not in fields:
                raise Error(f"unknown setting {prefix + str(key)!r}. {format_suggestion(str(key), fields)}")
            _reject_unknown_names(item, fields.get(key) or getattr(alternative, "value_type", None), f"{prefix}{key}.")
