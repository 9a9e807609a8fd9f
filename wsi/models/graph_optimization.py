"""Rewrites of the 8-bit ONNX graph that speed up onnxruntime without changing the output."""

from collections.abc import Callable, Iterator

import numpy as np
import onnx
from onnx import helper, numpy_helper

from wsi.types import Array

# Indices of QLinearConv inputs: the weights, their scales and zero points, and the bias.
_WEIGHTS_INDEX, _PER_CHANNEL_INDICES = 3, (3, 4, 5, 8)


def optimize_graph(model: onnx.ModelProto) -> onnx.ModelProto:
    """Apply all rewrites to `model` in place, and return it."""
    if model.graph.input[0].type.tensor_type.shape.dim[3].dim_value == 3:
        _pad_input_channels(model.graph)
    for resize in [node for node in model.graph.node if node.op_type == "Resize"]:
        _remove_resize(model.graph, resize)
    return model


def _update_initializer(
    graph: onnx.GraphProto, name: str, transform: Callable[[Array], Array]
) -> None:
    """Replace the initializer `name` of `graph` by the result of `transform`."""
    tensor = next(tensor for tensor in graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(transform(numpy_helper.to_array(tensor)), name))


def _pad_input_channels(graph: onnx.GraphProto) -> None:
    """Add a fourth input channel with zero weights; the fast convolution needs a multiple of 4."""
    first_convolution = next(node for node in graph.node if node.op_type == "QLinearConv")
    _update_initializer(
        graph,
        first_convolution.input[_WEIGHTS_INDEX],
        lambda weights: np.pad(weights, ((0, 0), (0, 1), (0, 0), (0, 0))),
    )
    graph.input[0].type.tensor_type.shape.dim[3].dim_value = 4


def _remove_resize(graph: onnx.GraphProto, resize: onnx.NodeProto) -> None:
    """Replace the slow `resize` node by duplicated output channels and a broadcast addition.

    In channels-last layout, duplicating the channels doubles the width of a row.
    """
    coarse = next(node for node in graph.node if resize.input[0] in node.output)
    for index in _PER_CHANNEL_INDICES:
        _update_initializer(
            graph, coarse.input[index], lambda values: np.concatenate([values, values])
        )
    add = next(node for node in graph.node if resize.output[0] in node.input)
    nodes = [
        new_node
        for node in graph.node
        if node != resize and resize.input[-1] not in node.output
        for new_node in (_create_broadcast_add(add, resize.input[0]) if node == add else [node])
    ]
    del graph.node[:]
    graph.node.extend(nodes)


def _create_broadcast_add(add: onnx.NodeProto, coarse: str) -> Iterator[onnx.NodeProto]:
    """Yield nodes that add each row of `coarse` to two rows of the first input of `add`.

    onnxruntime cancels the transposes.
    """
    nodes: list[onnx.NodeProto] = []

    def append_node(op_type: str, *inputs: str, **attributes: object) -> str:
        output = f"{add.output[0]}_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))  # type: ignore[arg-type]
        return output

    fine, rows = (
        append_node("Transpose", name, perm=[0, 2, 3, 1]) for name in (add.input[0], coarse)
    )
    rows = append_node("Reshape", rows, append_node("Constant", value_ints=[0, 0, 1, -1]))
    leading_shape = append_node("Shape", rows, end=2)
    paired_shape = append_node(
        "Concat", leading_shape, append_node("Constant", value_ints=[2, -1]), axis=0
    )
    inputs = append_node("Reshape", fine, paired_shape), *add.input[1:3], rows, *add.input[4:]
    total = append_node(
        "Reshape", append_node(add.op_type, *inputs, domain=add.domain), append_node("Shape", fine)
    )
    yield from nodes
    yield helper.make_node("Transpose", [total], add.output, perm=[0, 3, 1, 2])
