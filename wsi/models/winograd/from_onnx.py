"""Conversion of an ONNX graph to layer arrays, which models store because onnx imports slowly."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from wsi.types import Array

# The layers always use channels-last layout, so these operators are skipped.
_LAYOUT_OPS = {"Identity", "Transpose", "Reshape"}
_SHAPE_OPS = {"Constant", "Shape", "Concat"}


def extract_layer_arrays(content: bytes) -> dict[str, Array]:
    """Return the layer arrays of a graph from `quantization.export_quantized_onnx`.

    Layer ``n`` computes image ``n`` from its sources.
    """
    graph = onnx.load_from_string(content).graph
    values_by_name: dict[str, Any] = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer
    }
    values_by_name[graph.input[0].name] = 0
    layers: dict[int, dict[str, Any]] = {}
    reshaped_names = {node.output[0] for node in graph.node if node.op_type == "Reshape"}
    for node in graph.node:
        if node.op_type in _LAYOUT_OPS:
            values_by_name[node.output[0]] = values_by_name[node.input[0]]
        elif node.op_type not in _SHAPE_OPS:
            # `graph_optimization` reshapes the operands of a sum that upsamples one of them.
            is_upsampled = node.op_type == "QLinearAdd" and node.input[0] in reshaped_names
            parse_node = _parse_upsampled_sum if is_upsampled else _PARSERS[node.op_type]
            attributes = {
                attribute.name: helper.get_attribute_value(attribute)
                for attribute in node.attribute
            }
            values_by_name[node.output[0]] = index = len(layers) + 1
            layers[index] = parse_node([values_by_name[name] for name in node.input], attributes)
            if is_upsampled:
                _remove_duplicate_channels(layers[layers[index]["sources"][1]])
    arrays = {
        f"{i}/{name}": np.array(value)
        for i, layer in layers.items()
        for name, value in layer.items()
    }
    return arrays | {"outputs": np.array([values_by_name[output.name] for output in graph.output])}


def _parse_convolution(inputs: list[Any], attributes: dict[str, Any]) -> dict[str, Any]:
    source, source_scale, source_zero, weights, weight_scales, weight_zeros, *output = inputs
    scale, zero, bias = output
    assert not (source_zero or weight_zeros.any()), "every input comes from a ReLU"
    return {
        "sources": [source],
        "weights": weights,
        "bias": bias,
        "scales": source_scale * weight_scales / scale,
        "zero": zero,
        "stride": attributes["strides"],
        "padding": attributes["pads"][:2],
    }


def _parse_upsampled_sum(inputs: list[Any], _: dict[str, Any]) -> dict[str, Any]:
    fine, fine_scale, fine_zero, coarse, coarse_scale, coarse_zero, scale, zero = inputs
    assert not (fine_zero or coarse_zero or zero), "every input comes from a ReLU"
    return {"sources": [fine, coarse], "weights": [fine_scale / scale, coarse_scale / scale]}


def _parse_residual_sum(inputs: list[Any], _: dict[str, Any]) -> dict[str, Any]:
    first, first_scale, first_zero, second, second_scale, second_zero, scale, zero = inputs
    weights = [first_scale / scale, second_scale / scale]
    # onnxruntime's compiler fuses the first product with the addition.
    excess = np.float32(float(weights[0]) * int(first_zero) + float(weights[1] * second_zero))
    return {"sources": [first, second], "weights": weights, "offset": zero - excess}


def _parse_max_pool(inputs: list[Any], attributes: dict[str, Any]) -> dict[str, Any]:
    geometry = [attributes[name] for name in ("kernel_shape", "strides", "pads")]
    assert geometry == [[3, 3], [2, 2], [1, 1, 1, 1]], "the only pooling layer is that of ResNet"
    return {"sources": inputs}


_PARSERS = {
    "QLinearConv": _parse_convolution,
    "QLinearAdd": _parse_residual_sum,
    "MaxPool": _parse_max_pool,
}


def _remove_duplicate_channels(convolution: dict[str, Any]) -> None:
    """Remove the duplicate output channels that `graph_optimization` added to `convolution`."""
    for name in ("weights", "bias", "scales"):
        convolution[name] = np.split(convolution[name], 2)[0]
