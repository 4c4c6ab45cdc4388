"""An incremental compiler from trained neural networks to FPGA bitfiles and microcontroller firmware."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from .engine.code import install_importer
from .errors import Error

if TYPE_CHECKING:
    from .api import Design, build
    from .doit_plugin.entry_point import tasks
    from .runtime.serial_driver import Driver

__all__ = ["Design", "Driver", "Error", "build", "tasks"]

install_importer()

# onnxruntime, which checks each build, would otherwise send telemetry: a device identifier and model metadata.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# The module of each name that is imported on first use, so that a null build loads neither numpy nor onnx.
_LAZY_EXPORTS = {
    "Design": "api",
    "Driver": "runtime.serial_driver",
    "build": "api",
    "tasks": "doit_plugin.entry_point",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_LAZY_EXPORTS[name]}", __name__), name)
