"""The samples and labels from a design's ``data`` setting."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct

from ..errors import Error
from .arrays import Array, read_arrays
from .artifacts import DATASET


class DecisionRule(Struct, frozen=True):
    """Defines how a model's first output is converted to a class index."""

    class_count: int | None = None  # None for a scalar output, which may be a logit or a class index
    thresholds: tuple[float, ...] = ()  # for a scalar output: the threshold as a probability, and as a logit


def reduce_to_decision(output: Array) -> Array:
    """Return for each row of ``output`` the index of its largest score, or its value if it is a scalar."""
    rows = output.reshape(len(output), -1)
    return rows.argmax(1) if rows.shape[1] > 1 else rows[:, 0]


class Dataset(Struct, frozen=True):
    """The samples of each model input, and optionally a class label for each sample."""

    inputs: list[Array]  # in the order and shapes of the model's inputs
    labels: Array | None

    def compute_accuracy(self, decisions: Array, rule: DecisionRule) -> float:
        """Return the fraction of ``decisions``, from ``reduce_to_decision``, that equal the labels."""
        assert self.labels is not None
        is_binary = self.labels.max() <= 1 or len(np.unique(self.labels)) == 2
        class_count = rule.class_count or (2 if is_binary else None)
        if class_count and (is_out_of_range := self.labels >= class_count).any():
            row = is_out_of_range.argmax()
            raise Error(
                f"row {row} has the label {self.labels[row]}, but the model's first output has the classes 0 to "
                f"{class_count - 1}. Number the labels from 0."
            )
        if not rule.thresholds or not class_count:
            return float(np.mean(np.rint(decisions) == self.labels))
        # A model does not record whether its output is a logit. An output that is never negative is not one.
        probability_threshold, logit_threshold = rule.thresholds
        thresholds = rule.thresholds if decisions.min() < logit_threshold else (probability_threshold,)
        return max(float(np.mean((decisions >= threshold) == self.labels)) for threshold in thresholds)


def read_dataset(files: Mapping[str, bytes], prefix: str = "") -> Dataset | None:
    """Return the dataset under ``prefix``, or None if the design has no ``data``."""
    return read_arrays(DATASET, Dataset, files, prefix) if prefix + DATASET.structure.name in files else None
