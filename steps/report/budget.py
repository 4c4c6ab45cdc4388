"""Checks a stage's metrics against the design's ``budget``."""

from ..engine.files import Files
from ..errors import Error
from ..ir.artifacts import METRICS
from .metrics import MAXIMIZED_METRICS, format_metric


def check_budget(files: Files, limits: dict[str, float]) -> Files:
    """Raise Error that lists every metric that violates its entry in ``limits``. The step has no outputs."""
    metrics, violations = METRICS.read(files), []
    for name, limit in limits.items():
        if name not in metrics:
            raise Error(f"budget: {name} needs `labels` in `data`.")
        value, is_minimum = metrics[name], name in MAXIMIZED_METRICS
        if value < limit if is_minimum else value > limit:
            side = "below" if is_minimum else "above"
            violations.append(
                f"{name} is {format_metric(name, value)}, {side} its budget of {format_metric(name, limit)}"
            )
    if violations:
        raise Error("; ".join(violations) + ".")
    return {}
