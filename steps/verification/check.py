"""Compares the C simulation with the source model in every build. docs/checking.md states the rules."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..csim.simulator import Simulator
from ..engine.files import Files
from ..errors import Error, error_context
from ..ir.arrays import Array
from ..ir.artifacts import METRICS, PORT_SCALES
from ..ir.dataset import DecisionRule, read_dataset, reduce_to_decision
from ..ir.layers import Layer, read_layers, read_streamlined_layer
from ..ir.network import Port
from ..runtime.execute import MAX_CHUNK_ELEMENTS, SaturationError, locate_saturation
from ..runtime.ports import to_tensors
from ..runtime.samples import choose_rows, count_layerwise_rows
from . import diagnosis
from .artifacts import STREAMLINE_PREFIX, THRESHOLDS_PREFIX
from .layerwise import compare_layers, compare_with_reference
from .metrics import (
    MIN_FRACTION_WITHIN_TOLERANCE,
    compute_element_errors,
    compute_relative_errors,
    compute_required_tolerance,
    is_close,
)
from .outputs import OutputRole, find_output_role
from .source_outputs import SourceModelOutputs

MIN_AGREEMENT = 0.95
DIVERGENCE_TOLERANCE = 0.1  # for exact layers, whose end-to-end errors come only from the source model's rounding
MAX_TOLERANCE_FOR_LOGITS = 0.01
MIN_DIAGNOSIS_ROWS = 16
REFERENCE_ROWS = 8


@dataclass(frozen=True)
class OutputComparison:
    """The simulated and the source model's values of one output, on the compared rows."""

    port: Port
    role: OutputRole
    actual: Array
    expected: Array
    may_be_scores: bool

    @cached_property
    def errors(self) -> Array:
        """The relative error of each value, as [rows, elements]."""
        return compute_relative_errors(self.actual, self.expected, self.role.is_probability)

    @cached_property
    def top1_agreement(self) -> float | None:
        """The fraction of top-1 classes that equal the source model's, or None if the output has no classes."""
        matches = self.role.compare_classes(self.actual, self.expected, self.may_be_scores)
        return None if matches is None else float(matches.mean())


def check_network(
    files: Files,
    tolerance: float,
    min_agreement: float | None,
    saturate: bool,
    bits: int,
    layer_settings: diagnosis.LayerSettings,
) -> Files:
    """Return the csim stage's metrics, or raise Error if the network differs from the source model.

    ``bits`` and ``layer_settings`` are used only to suggest wider formats after a failure.
    """
    checker = _Checker(files, tolerance, min_agreement)
    decisions = checker.run_dataset(saturate)
    metrics = checker.check_fixed_point(bits, layer_settings) if checker.is_approximate else checker.check_exact()
    rule = checker.infer_decision_rule(PORT_SCALES.read(files))
    if checker.dataset and checker.dataset.labels is not None:
        metrics["accuracy"] = checker.dataset.compute_accuracy(decisions, rule)
    return METRICS.write(metrics | {"decision_rule": rule})


class _Checker:
    """Holds the simulator, the source model and the rows that they are compared on."""

    def __init__(self, files: Files, tolerance: float, min_agreement: float | None) -> None:
        self._files = files
        self._tolerance = tolerance
        self._min_agreement = min_agreement
        self._simulator = Simulator(files)
        self._network = network = self._simulator.network
        self._layers = [read_streamlined_layer(files, node.identifier, STREAMLINE_PREFIX) for node in network.nodes]
        self.dataset = read_dataset(files)
        operation_count = sum(layer.operation_count for layer in self._layers)
        self._inputs = choose_rows(network, operation_count, self.dataset)
        self._row_count = len(self._inputs[0])
        self._chunk_size = count_layerwise_rows(network, operation_count)  # rows whose inner tensors are held at once
        self._source = SourceModelOutputs(files, self._simulator, [x[: self._chunk_size] for x in self._inputs])
        self.is_approximate = self._source.source_map.is_approximate

    @cached_property
    def _lowered_layers(self) -> dict[str, Layer]:
        return read_layers(self._files, self._network.nodes, THRESHOLDS_PREFIX)

    @cached_property
    def _comparisons(self) -> list[OutputComparison]:
        chunks = [self._source.outputs]
        for start in range(self._chunk_size, self._row_count, self._chunk_size):
            inputs = [x[start : start + self._chunk_size] for x in self._inputs]
            chunks.append(self._source.evaluate_inputs(inputs, only_outputs=True).outputs)
        outputs = self._simulator.run_network(self._inputs)
        return [
            self._compare_output(port, actual, np.concatenate([chunk[index] for chunk in chunks]).reshape(actual.shape))
            for index, (port, actual) in enumerate(zip(self._network.outputs, outputs, strict=True))
        ]

    def _compare_output(self, port: Port, actual: Array, expected: Array) -> OutputComparison:
        if not np.isfinite(expected).any():
            rows = "rows of `data`" if self.dataset else "random rows"
            raise Error(
                f"the source model's output {port.name!r} is NaN or infinite on all {len(expected):,} compared "
                f"{rows}, so the build cannot be checked. Set `data` to inputs that the model is defined for."
            )
        role = find_output_role(self._network, self._layers, port, expected)
        has_labels = self.dataset is not None and self.dataset.labels is not None
        is_classifier = port is self._network.outputs[0] and (has_labels or self._min_agreement is not None)
        # Logits are indistinguishable from a regression, whose nearly equal values may swap under a raised tolerance.
        may_be_logits = self._tolerance <= MAX_TOLERANCE_FOR_LOGITS and role.final_nonlinearity is None
        return OutputComparison(port, role, actual, expected, is_classifier or may_be_logits or not self.is_approximate)

    def run_dataset(self, saturate: bool) -> Array:
        """Return ``reduce_to_decision`` of the first output for all rows of ``data``.

        Raises Error if a row gives NaN, or if it saturates and ``saturate`` is false.
        """
        if self.dataset is None:
            return np.empty(0)
        network, decisions = self._network, []
        row_size = sum(network.tensors[port.tensor].size for port in (*network.inputs, *network.outputs))
        chunk_size = max(MAX_CHUNK_ELEMENTS // row_size, 1)
        for start in range(0, len(self.dataset.inputs[0]), chunk_size):
            inputs = to_tensors(network, [x[start : start + chunk_size] for x in self.dataset.inputs])
            try:
                outputs = self._simulator.run_network(inputs, saturate=saturate)
            except SaturationError as error:
                saturation = locate_saturation(network, self._lowered_layers, inputs, error, start)
                raise Error(
                    f"on `data`, {saturation.description} Widen that `format`, raise `bits` if it has none, or set "
                    "`saturate: true` to clamp."
                ) from None
            for port, y in zip(network.outputs, outputs, strict=True):
                if (has_nan := np.isnan(y.reshape(len(y), -1)).any(1)).any():
                    raise self._create_nan_error(port, inputs, int(has_nan.argmax()), start)
            decisions.append(reduce_to_decision(outputs[0]))
        return np.concatenate(decisions)

    def _create_nan_error(self, port: Port, inputs: list[Array], index: int, first_row: int) -> Error:
        tensors = self._simulator.run_layers([x[index : index + 1] for x in inputs])
        layer_name = next(node.name for node in self._network.nodes if np.isnan(tensors[node.output]).any())
        return Error(
            f"output {port.name!r} is NaN on row {first_row + index} of `data`; the first NaN is in layer "
            f"{layer_name!r}. Correct the model, or remove the rows that it is not defined for."
        )

    def infer_decision_rule(self, port_scales: dict[str, tuple[float, int]]) -> DecisionRule:
        """Return how the first output maps to a class. ``port_scales`` has TFLite ports' scales and zero points."""
        output = self._comparisons[0]
        if (element_count := output.expected[0].size) > 1:
            return DecisionRule(element_count)
        if output.role.class_count:
            return DecisionRule(output.role.class_count)
        scale, zero_point = port_scales.get(output.port.name, (1, 0))
        class_count = 2 if output.role.is_probability or output.port.name in port_scales else None
        return DecisionRule(class_count, (zero_point + 0.5 / scale, zero_point))

    def check_exact(self) -> dict[str, Any]:
        """Return the metrics of a layerwise comparison on the first rows and on rows whose outputs differ."""
        row_count, chunk_size, outputs = self._row_count, self._chunk_size, self._comparisons
        close_masks = [is_close(output.actual, output.expected).reshape(row_count, -1) for output in outputs]
        is_row_close = np.logical_and.reduce([mask[chunk_size:].all(1) for mask in close_masks])
        differing_rows = chunk_size + np.flatnonzero(~is_row_close)[: max(chunk_size, REFERENCE_ROWS)]
        rows = np.concatenate([np.arange(min(chunk_size, row_count)), differing_rows])
        rounding_steps = Counter[str]()
        for start in range(0, len(rows), chunk_size):
            source, inputs = self._trace_source(rows[start : start + chunk_size])
            rounding_steps += compare_layers(self._simulator, self._layers, source, inputs)
        defined_masks = []
        for output, close_mask in zip(outputs, close_masks, strict=True):
            if self.dataset:
                with error_context(f"output {output.port.name!r}"):
                    self._require_no_divergence(output, close_mask, rounding_steps)
            defined_masks.append(close_mask[np.isfinite(output.expected).reshape(row_count, -1)])
        value_agreement = float(np.concatenate(defined_masks).mean())
        return self._collect_metrics(value_agreement) | {"rounding_steps": rounding_steps.total()}

    def _require_no_divergence(self, output: OutputComparison, close_mask: Array, rounding_steps: Counter[str]) -> None:
        """Raise Error if rounding differences that each layer is allowed have accumulated in ``output``."""
        if output.top1_agreement is not None:
            if output.top1_agreement >= self._get_min_agreement(MIN_AGREEMENT):
                return
            problem = f"top-1 agrees with the source model's on only {output.top1_agreement:.1%} of `data`"
            acceptance = diagnosis.format_agreement(output.top1_agreement)
        else:
            errors, tolerance = np.where(close_mask, 0, output.errors), max(self._tolerance, DIVERGENCE_TOLERANCE)
            required_tolerance = min(float(np.quantile(errors, MIN_AGREEMENT, method="inverted_cdf")), 1)
            if required_tolerance <= tolerance:
                return
            problem = (
                f"only {np.mean(errors <= tolerance):.1%} of its values on `data` differ from the source model's by "
                f"at most {tolerance:.0%} of their spread"
            )
            acceptance = diagnosis.format_tolerance(required_tolerance)
        if rounding_steps:
            cause = (
                f"Every layer is exact, but from layer {next(iter(rounding_steps))!r} on, {rounding_steps.total():,} "
                "sums lie on a quantizer threshold, where the source model's float32 rounding error decides the "
                "result. Power-of-two scales or a small bias remove such ties."
            )
        else:
            cause = "Every layer matches to float32 precision, but the network amplifies the rounding errors."
        raise Error(f"{problem}. {cause} {diagnosis.format_remedies([], [acceptance])}")

    def check_fixed_point(self, bits: int, layer_settings: diagnosis.LayerSettings) -> dict[str, Any]:
        """Return the metrics of an end-to-end comparison, or raise Error if the tolerance or agreement is not met."""
        reference_inputs = [x[: min(self._chunk_size, REFERENCE_ROWS)] for x in self._inputs]
        compare_with_reference(self._simulator, list(self._lowered_layers.values()), reference_inputs)
        tolerance = self._tolerance
        numeric = [output for output in self._comparisons if not output.role.class_count]
        inaccurate = [output for output in numeric if min(compute_required_tolerance(output.errors), 1) > tolerance]
        disagreeing = [output for output in self._comparisons if self._is_below_min_agreement(output)]
        if inaccurate or disagreeing:
            raise self._create_precision_error(inaccurate, disagreeing, bits, layer_settings)
        fraction = min((float(np.mean(output.errors <= tolerance)) for output in numeric), default=1.0)
        return self._collect_metrics(fraction) | {"tolerance": tolerance, "within_tolerance": fraction}

    def _is_below_min_agreement(self, output: OutputComparison) -> bool:
        if output.top1_agreement is None or not (self.dataset or output.role.class_count):
            return False
        return output.top1_agreement < self._get_fixed_point_min_agreement(output)

    def _get_fixed_point_min_agreement(self, output: OutputComparison) -> float:
        # A class index has no tolerance test, so its agreement must reach the fraction that applies to values.
        return self._get_min_agreement(MIN_FRACTION_WITHIN_TOLERANCE if output.role.class_count else MIN_AGREEMENT)

    def _get_min_agreement(self, default: float) -> float:
        if self._min_agreement is not None:
            return self._min_agreement
        return 0 if self._tolerance == 1 else default

    def _create_precision_error(
        self,
        inaccurate: list[OutputComparison],
        disagreeing: list[OutputComparison],
        bits: int,
        layer_settings: diagnosis.LayerSettings,
    ) -> Error:
        """Return the error for outputs that exceed the tolerance or miss the agreement, with settings that pass."""
        tolerance, problems, acceptances = self._tolerance, [], []
        error_ratio = 1.0  # of the measured error to the allowed one
        if inaccurate:
            worst = max(inaccurate, key=lambda output: compute_required_tolerance(output.errors))
            required_tolerance = compute_required_tolerance(worst.errors)
            element_errors = compute_element_errors(worst.errors)
            problems.append(
                f"{np.mean(worst.errors <= tolerance):.1%} of the values of output {worst.port.name!r} are within "
                f"{tolerance:.2%} of their element's spread (required: {MIN_FRACTION_WITHIN_TOLERANCE:.0%} overall "
                f"and 90% for each element); element {element_errors.argmax()} has an error of "
                f"{element_errors.max():.1%} of its spread"
            )
            acceptances.append(diagnosis.format_tolerance(required_tolerance))
            error_ratio = required_tolerance / tolerance
        if disagreeing:
            agreement, output_name = min((output.top1_agreement or 0, output.port.name) for output in disagreeing)
            min_agreement = self._get_fixed_point_min_agreement(disagreeing[0])
            problems.append(
                f"top-1 of output {output_name!r} agrees with the source model's on {agreement:.1%} of the rows, "
                f"below the minimum of {min_agreement:.1%}"
            )
            acceptances.append(diagnosis.format_agreement(agreement))
            # Odds, not a fraction: far from full agreement, one more bit gains little.
            odds = (1 - agreement) / max(agreement, 0.01)
            error_ratio = max(error_ratio, odds / max(1 - min_agreement, 0.1 / self._row_count))
        source, inputs = self._trace_source(np.arange(min(self._row_count, max(self._chunk_size, MIN_DIAGNOSIS_ROWS))))
        port = [*inaccurate, *disagreeing][0].port
        layer_errors = diagnosis.measure_layer_errors(self._simulator, self._layers, source, inputs, port)
        origin = diagnosis.find_error_origin(layer_errors, tolerance) or self._network.get_nodes("core")[-1]
        sentences = [f"in fixed point, {'; and '.join(problems)}.", f"The error starts at layer {origin.name!r}."]
        if self.dataset and (outliers := diagnosis.describe_outliers(self._network.inputs, self.dataset.inputs)):
            sentences.append(outliers)
        improvements = diagnosis.suggest_precision(layer_errors, error_ratio, tolerance, bits, layer_settings)
        return Error(" ".join([*sentences, diagnosis.format_remedies(improvements, acceptances)]))

    def _trace_source(self, rows: Array) -> tuple[SourceModelOutputs, list[Array]]:
        """Return the source model's inner tensors and the inputs for the compared rows with the indices ``rows``."""
        inputs = [x[rows] for x in self._inputs]
        is_first_chunk = np.array_equal(rows, np.arange(len(self._source.outputs[0])))
        return self._source if is_first_chunk else self._source.evaluate_inputs(inputs), inputs

    def _collect_metrics(self, value_agreement: float) -> dict[str, Any]:
        top1_agreements = [output.top1_agreement for output in self._comparisons if output.top1_agreement is not None]
        max_errors = (float(output.errors.max()) for output in self._comparisons if not output.role.class_count)
        return {
            "checked_against": self._source.oracle.executor_description,
            "rows": self._row_count,
            "on_data": bool(self.dataset),
            "agreement": min(top1_agreements, default=value_agreement),
            "agreement_of": "top-1" if top1_agreements else "values",
            "largest_error": max(max_errors, default=0.0),
        }
