"""Renders Jinja templates that a step received as inputs."""

from functools import lru_cache
from typing import Any

import jinja2

from ..engine.files import Files

TEMPLATE_SUFFIX = ".j2"


def render_template(template: bytes, files: Files | None = None, /, **variables: Any) -> bytes:
    """Return ``template`` rendered with ``variables``. It can include or import the .j2 files in ``files``."""
    return _render_template(template, files or {}, variables, autoescape=False)


def render_html(template: bytes, files: Files, /, **variables: Any) -> bytes:
    """Return ``template`` rendered as by ``render_template``, but with every interpolated value HTML-escaped."""
    return _render_template(template, files, variables, autoescape=True)


def _render_template(template: bytes, files: Files, variables: dict[str, Any], autoescape: bool) -> bytes:
    includes = tuple((name, source) for name, source in files.items() if name.endswith(TEMPLATE_SUFFIX))
    return _compile_template(template, includes, autoescape).render(variables).encode()


@lru_cache(maxsize=64)
def _compile_template(template: bytes, includes: tuple[tuple[str, bytes], ...], autoescape: bool) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.DictLoader({name: source.decode() for name, source in includes}),
        undefined=jinja2.StrictUndefined,
        autoescape=autoescape,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.from_string(template.decode())
