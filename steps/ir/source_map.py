"""Maps the network's tensors to the corresponding tensors of the source model."""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from numpy.lib.stride_tricks import as_strided

from .arrays import Array, read_arrays
from .artifacts import SOURCE_MAP
from .strided_copy import StridedCopy

KERAS_PRODUCER = "bitkiln.keras"  # the producer_name of an ONNX graph that bitkiln converted from a Keras model


class SourceTensorMapping(Struct, frozen=True):
    """Relates a network tensor ``x`` to a source tensor, which is ``x * scale + offset`` after ``permutation``."""

    tensor: int
    source_name: str
    shape: tuple[int, ...]  # of one sample of the source tensor
    permutation: StridedCopy  # from the network's element order to the source model's
    scale: Array
    offset: Array

    def to_source(self, x: Array) -> Array:
        """Return the network tensor ``x`` in the source tensor's units and shape."""
        values = x.reshape(-1, len(self.scale)) * self.scale + self.offset
        read_offsets, _ = self.permutation.compute_offsets()
        return np.asarray(values.reshape(x.shape)[:, read_offsets].reshape(len(x), *self.shape))

    def from_source(self, source_values: Array) -> Array:
        """Return ``source_values`` in the network tensor's units and element order, as unrounded float64."""
        source_values = source_values.reshape(len(source_values), -1)
        x = np.empty(source_values.shape)
        start_offsets, loops = self.permutation.start_offsets, self.permutation.loops
        if len(start_offsets) == 1:  # a transpose, for which computing the offsets would take longer than the copy
            shape = len(x), *(loop.trip_count for loop in loops)
            strides = x.strides[0], *(loop.source_stride * x.itemsize for loop in loops)
            as_strided(x[:, start_offsets[0, 0] :], shape, strides)[...] = source_values.reshape(shape)
        else:
            x[:, self.permutation.compute_offsets()[0]] = source_values
        channel_view = x.reshape(-1, len(self.scale))
        channel_view -= self.offset
        channel_view /= self.scale
        return x


class SourceMap(Struct, frozen=True):
    """The information that verification needs, besides the layers, to compare a network with its source model."""

    mappings: tuple[SourceTensorMapping, ...]
    # By node: the bound on the source model's float32 rounding error in an integer accumulator, in accumulator LSBs.
    rounding_error_bounds: tuple[float, ...]
    declared_inputs: dict[str, SourceTensorMapping]  # by input name: the formats from the `inputs` setting
    is_approximate: bool  # float layers were converted to fixed point, so outputs are compared within a tolerance
    rounded_tensors: tuple[int, ...]  # the float tensors that an output port carries in a format with a proven range


def read_source_map(files: Mapping[str, bytes], prefix: str = "") -> SourceMap:
    """Return the source map from the streamline stage's outputs, which are under ``prefix``."""
    return read_arrays(SOURCE_MAP, SourceMap, files, prefix)
