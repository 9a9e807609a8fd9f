"""Export of PyTorch networks to 8-bit ONNX, whose outputs are identical on all processors."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from wsi.models import graph_optimization, runtime
from wsi.types import Array


def export_quantized_onnx(
    network: nn.Module,
    calibration: Sequence[Array],
    input_name: str,
    logit_step: float,
    output_names: Sequence[str] = ("logits",),
) -> bytes:
    """Return `network` as a serialized ONNX graph with uint8, channels-last inputs and outputs.

    The `calibration` batches set the activation ranges. An output value v encodes the logit
    ``(v - 128) * logit_step``.
    """
    quantization = runtime.import_onnxruntime("quantization")

    class CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc, name-defined]
        batches = ({input_name: batch.astype(np.float32)} for batch in calibration)

        def get_next(self) -> dict[str, Array] | None:
            return next(self.batches, None)

    with (
        tempfile.TemporaryDirectory() as directory,
        warnings.catch_warnings(action="ignore"),
        _suppress_log_warnings(),
    ):
        float_path, quantized_path = Path(directory, "float.onnx"), Path(directory, "int8.onnx")
        torch.onnx.export(
            network.eval(),
            (torch.zeros(calibration[0][:1].shape),),
            float_path,
            dynamo=False,
            input_names=[input_name],
            output_names=list(output_names),
            dynamic_axes={input_name: {0: "n", 1: "y", 2: "x"}},
        )
        nodes = onnx.load(float_path).graph.node
        logit_range = _create_range_override(-128 * logit_step, 127 * logit_step)
        overrides = {node.input[0]: logit_range for node in nodes if node.output[0] in output_names}
        overrides[nodes[0].output[0]] = _create_range_override(0, 255)
        quantization.quantize_static(
            float_path,
            quantized_path,
            CalibrationReader(),
            quant_format=quantization.QuantFormat.QOperator,
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            # Seven-bit weights cannot saturate on processors without VNNI.
            reduce_range=True,
            extra_options={"TensorQuantOverrides": overrides, "CalibMovingAverage": True},
        )
        return bytes(
            graph_optimization.optimize_graph(
                _remove_float_conversions(onnx.load(quantized_path))
            ).SerializeToString()
        )


def _create_range_override(low: float, high: float) -> list[dict[str, np.float32]]:
    return [{"rmin": np.float32(low), "rmax": np.float32(high)}]


@contextmanager
def _suppress_log_warnings() -> Iterator[None]:
    """Suppress the quantizer's preprocessing warnings, which do not apply to these graphs."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


def _remove_float_conversions(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace the input quantization and output dequantization of `model` by identities."""
    graph = model.graph
    quantize = next(node for node in graph.node if node.op_type == "QuantizeLinear")
    outputs = [(n, value) for value in graph.output for n in graph.node if value.name in n.output]
    for node, value in ((quantize, graph.input[0]), *outputs):
        node.op_type = "Identity"
        del node.input[1:], node.attribute[:]
        value.type.tensor_type.elem_type = onnx.TensorProto.UINT8
    del graph.value_info[:]
    return model
