"""8-bit network inference by Winograd convolution, with outputs identical to onnxruntime's."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property
from itertools import batched
from typing import Any

import cv2
import numpy as np
from llvmlite import binding

from wsi.jit import targets
from wsi.models.winograd import layers, simd
from wsi.models.winograd.layers import INTERIOR, Convolution, Shape, UpsampledSum
from wsi.models.winograd.residual import MaxPool, ResidualSum
from wsi.models.winograd.stacking import ImageStack
from wsi.types import Array

_FULL_MASK = np.ones((1, 1), np.bool_)
# A larger stack no longer fits in the cache.
_STACK_SIZE = 6
# A multiple of the stride of every network.
_PROBE_SIDE = 256


def is_supported() -> bool:
    """Return whether the CPU that Numba compiles for has AVX2 and FMA."""
    return targets.get_current_features().issuperset(simd.CPU_FEATURES)


def is_faster() -> bool:
    """Return whether the kernels are supported and the CPU lacks AVX-512 and VNNI.

    With either extension, onnxruntime uses wider instructions than these kernels.
    """
    features = binding.get_host_cpu_features()
    return is_supported() and not (features.get("avx512bw") or features.get("avxvnni"))


def _create_layer(fields: dict[str, Any]) -> Convolution | ResidualSum | UpsampledSum | MaxPool:
    if "bias" in fields:
        return Convolution(**fields)
    if "offset" in fields:
        return ResidualSum(**fields)
    return UpsampledSum(**fields) if "weights" in fields else MaxPool(**fields)


class Network:
    """A network built from the arrays of `from_onnx.extract_layer_arrays`. Image 0 is the input."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        fields: dict[int, dict[str, Any]] = {}
        for key, values in arrays.items():
            index, _, name = key.partition("/")
            if name:
                is_setting = name in ("sources", "zero", "stride", "padding")
                fields.setdefault(int(index), {})[name] = values.tolist() if is_setting else values
        for layer_fields in fields.values():
            if "bias" in layer_fields and layer_fields["sources"] != [0]:
                layer_fields["weights"] = layers.pad_input_channels(layer_fields["weights"])
        self._layers = {
            index: _create_layer(layer_fields) for index, layer_fields in sorted(fields.items())
        }
        self._outputs = [
            (index, len(fields[index]["bias"])) for index in arrays["outputs"].tolist()
        ]
        self._last_use = {
            source: index for index, layer in self._layers.items() for source in layer.sources
        }

    def __call__(self, pixels: Array, mask: Array | None = None) -> list[Array]:
        """Return the uint8 (y, x, channel) outputs for the uint8 (y, x, channel) `pixels`.

        The outputs are undefined outside the boolean `mask`. It spans `pixels`, in cells that
        consist of whole pixels of every output.
        """
        masks = self._find_required_pixels(pixels.shape[:2], _FULL_MASK if mask is None else mask)
        source = layers.clear_margin(layers.allocate_padded(*pixels.shape))
        source[INTERIOR] = pixels
        return self._run_layers(source, masks)

    def run_batch(self, images: Sequence[Array]) -> list[Array]:
        """Return the first output for each of `images`, whose sides are multiples of the stride."""
        stacks = batched(images, _STACK_SIZE, strict=False)
        return [output for stack in stacks for output in self._run_stack(stack)]

    def _run_stack(self, images: Sequence[Array]) -> list[Array]:
        stack = ImageStack([image.shape[:2] for image in images], self._stride)
        create_mask, shapes = cache(stack.create_mask), self._compute_shapes(stack.shape)
        masks = {index: create_mask(shapes[index]) for index in self._layers}
        output = self._run_layers(stack.join_images(images), masks, stack.clear_gaps)[0]
        return [output[slices] for slices in stack.list_slices(len(output))]

    def _run_layers(
        self,
        source: Array,
        masks: Mapping[int, Array],
        postprocess: Callable[[Array], Array] = lambda image: image,
    ) -> list[Array]:
        images = {0: source}
        for index, layer in self._layers.items():
            images[index] = postprocess(layer(masks[index], *(images[i] for i in layer.sources)))
            for source_index in layer.sources:
                if self._last_use[source_index] == index:
                    del images[source_index]
        return [layers.remove_margin(images[index], channels) for index, channels in self._outputs]

    @cached_property
    def _stride(self) -> int:
        """The number of input pixels along a pixel of the smallest image."""
        return _PROBE_SIDE // min(self._compute_shapes((_PROBE_SIDE, _PROBE_SIDE)).values())[0]

    def _compute_shapes(self, input_shape: Shape) -> dict[int, Shape]:
        shapes = {0: input_shape}
        for index, layer in self._layers.items():
            shapes[index] = layer.compute_shape(*(shapes[source] for source in layer.sources))
        return shapes

    def _find_required_pixels(self, shape: Shape, mask: Array) -> dict[int, Array]:
        """Return the uint8 mask of each image's pixels on which the outputs in `mask` depend."""
        shapes = self._compute_shapes(shape)
        masks = {index: np.zeros(shapes[index], np.uint8) for index in self._layers}
        for index, _ in self._outputs:
            masks[index] = cv2.resize(
                mask.view(np.uint8), shapes[index][::-1], interpolation=cv2.INTER_NEAREST_EXACT
            )
        for index, layer in reversed(self._layers.items()):
            if layer.sources != [0]:
                source_shapes = (shapes[source] for source in layer.sources)
                required = layer.find_required_pixels(masks[index], *source_shapes)
                for source, source_mask in zip(layer.sources, required, strict=True):
                    masks[source] |= source_mask
        return masks
