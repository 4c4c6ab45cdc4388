"""Include scanners for the C++ and Verilog kernels. Planning imports this module, so it imports no tool wrapper."""

from ..engine.step import IncludeScanner

HEADERS = IncludeScanner(
    "kernels", ("cpp/common", "cpp/host", "cpp/mcu", "cpp/bsp"), rb'#include "(\w+)\.h"', ".h", (".cpp",)
)
VERILOG_MODULES = IncludeScanner("kernels", ("verilog",), rb"\b(bk_\w+) #\(", ".v", (".v",))
