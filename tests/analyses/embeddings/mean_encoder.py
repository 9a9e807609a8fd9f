"""An ONNX encoder whose vectors are known."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def write_encoder(path="mean.onnx", shape=("n", 3, "y", "x"), dtype=TensorProto.FLOAT, gain=1):
    """Write a graph that returns the mean of each channel, times `gain`."""
    axes = [1, 2] if shape[3] == 3 else [2, 3]
    graph = helper.make_graph(
        [
            helper.make_node("Cast", ["images"], ["floats"], to=TensorProto.FLOAT),
            helper.make_node("ReduceMean", ["floats"], ["means"], axes=axes, keepdims=0),
            helper.make_node("Mul", ["means", "gain"], ["vectors"]),
        ],
        "mean",
        [helper.make_tensor_value_info("images", dtype, shape)],
        [helper.make_tensor_value_info("vectors", TensorProto.FLOAT, [shape[0], 3])],
        [numpy_helper.from_array(np.array(gain, np.float32), "gain")],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model_gen_version(graph, opset_imports=opsets), path)
    return path
