"""Compare `wsi.models.winograd` with onnxruntime and OpenVINO, each on one thread.

Reports the CPU time of the nuclei network alone and of whole `segment_nuclei` runs, each in a new
process with its imports, and whether the outputs equal onnxruntime's. OpenVINO is no dependency of
wsi, and is skipped unless it is importable:

    pip install --no-deps --target out/openvino openvino
    PYTHONPATH=out/openvino python -m benchmarks.inference [--quick]

`--quick` checks the benchmark on a small input; its times are not representative.
"""

import argparse
import resource
import subprocess
import sys
from functools import cache, partial
from importlib.util import find_spec

import numpy as np

import wsi
from benchmarks.common import (
    PANCREAS,
    ROOT,
    SCRATCH,
    measure_cpu_seconds,
    print_row,
    reset_scratch_directory,
)
from tests.thread_cluster import start_thread_cluster
from wsi import models
from wsi.engine import process_settings
from wsi.models import runtime

REFERENCE = "onnxruntime"
# The largest block that the detector passes to the network, with its margin.
BLOCK_SHAPE, QUICK_BLOCK_SHAPE = (912, 912), (128, 128)
REPEAT_COUNT = 3


def create_winograd_runner(model):
    """Return the network of `model` on the Winograd kernels."""
    from wsi.models import winograd

    return winograd.Network(model.get_array_group("layers"))


def create_onnxruntime_runner(model):
    """Return the network of `model` on onnxruntime, with the session options of the product."""
    return runtime._OnnxNetwork(model.arrays["onnx"].tobytes())


def import_openvino():
    """Import OpenVINO without its model converter, the only imported part that sends telemetry."""
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino

    return openvino


def build_int8_graph(model):
    """Build the layers of `model` with FakeQuantize nodes, which select OpenVINO's int8 kernels.

    OpenVINO 2026.5 cannot convert the per-channel QLinearConv nodes of the stored ONNX graph.
    """
    openvino = import_openvino()
    ops, arrays = openvino.opset13, model.get_array_group("layers")

    def quantize(node, zero_point=0):
        limits = -zero_point, 255 - zero_point, 0, 255
        return ops.fake_quantize(node, *map(np.float32, limits), 256)

    def convolve(source, layer):
        scales, padding = layer["scales"].reshape(-1, 1, 1, 1), layer["padding"].tolist()
        weights = ops.multiply(ops.convert(ops.constant(layer["weights"]), np.float32), scales)
        sums = ops.convolution(source, weights, layer["stride"].tolist(), padding, padding, [1, 1])
        bias = (layer["bias"] * layer["scales"]).astype(np.float32).reshape(1, -1, 1, 1)
        return quantize(ops.add(sums, bias), int(layer["zero"]))

    def add_upsampled(fine, coarse, layer):
        factors, axes = np.float32([2, 2]), np.int64([2, 3])
        upsampled = ops.interpolate(coarse, factors, "nearest", "scales", axes=axes)
        return quantize(
            ops.add(*map(ops.multiply, (fine, upsampled), layer["weights"], strict=True))
        )

    pixels = ops.parameter([1, -1, -1, 4], np.uint8)
    nodes = [quantize(ops.transpose(ops.convert(pixels, np.float32), np.int64([0, 3, 1, 2])))]
    while layer := model.get_array_group(f"layers/{len(nodes)}"):
        create_node = convolve if "bias" in layer else add_upsampled
        nodes.append(create_node(*(nodes[index] for index in layer["sources"]), layer))
    outputs = [
        ops.convert(ops.transpose(nodes[index], np.int64([0, 2, 3, 1])), np.uint8)
        for index in arrays["outputs"]
    ]
    return openvino.Model(outputs, [pixels])


def create_openvino_runner(model, static_shape=None):
    """Compile the network of `model` for one thread, with the compiled model cached on disk."""
    graph = build_int8_graph(model)
    graph.reshape([1, *(static_shape or (-1, -1)), 4])
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": 1,
        "NUM_STREAMS": 1,
        "CACHE_DIR": str(SCRATCH / "openvino-cache"),
    }
    request = import_openvino().Core().compile_model(graph, "CPU", settings).create_infer_request()
    return lambda image, mask=None: [
        batch[0] for batch in request.infer(image[None], share_inputs=True).values()
    ]


RUNNER_FACTORIES = {
    REFERENCE: create_onnxruntime_runner,
    "openvino": create_openvino_runner,
    "winograd": create_winograd_runner,
}


def list_available_runtimes():
    """Return the keys of `RUNNER_FACTORIES` that can run here, and print the others."""
    from wsi.models import winograd

    is_available = {
        REFERENCE: True,
        "openvino": find_spec("openvino") is not None,
        "winograd": winograd.is_supported(),
    }
    names = [name for name in RUNNER_FACTORIES if is_available[name]]
    print("Unavailable:", ", ".join(sorted(RUNNER_FACTORIES.keys() - names)) or "none")
    return names


def describe_difference(outputs, expected_outputs):
    """Return "equal", or the fraction of bytes that differ and the largest difference."""
    actual, expected = (np.concatenate(arrays, axis=None) for arrays in (outputs, expected_outputs))
    errors = np.abs(actual.astype(np.int16) - expected)
    if not errors.any():
        return "equal"
    return f"{np.mean(errors > 0):.2%} of bytes differ, by up to {errors.max()}"


def print_speedup(seconds_by_runtime):
    """Print the time of the fastest library divided by that of the Winograd kernels."""
    if "winograd" in seconds_by_runtime:
        library = min(seconds_by_runtime.keys() - {"winograd"}, key=seconds_by_runtime.get)
        speedup = seconds_by_runtime[library] / seconds_by_runtime["winograd"]
        print(f"winograd is {speedup:.2f} times as fast as the fastest library, {library}")


def benchmark_network(runtime_names, rgb, repeat_count):
    """Print the CPU time and output difference of each runtime on the block `rgb`."""
    model = models.load_bundled_model("nuclei")
    image = np.pad(255 - rgb, ((0, 0), (0, 0), (0, 1)))
    runners = {name: RUNNER_FACTORIES[name](model) for name in runtime_names}
    if "openvino" in runners:
        # OpenVINO's best case. A whole run cannot use it, because blocks vary in shape.
        runners["openvino, static shape"] = create_openvino_runner(model, rgb.shape[:2])
    expected_outputs, seconds = runners[REFERENCE](image), {}
    print_row(
        f"network on {rgb.shape[1]} x {rgb.shape[0]} px", "CPU ms", f"outputs against {REFERENCE}"
    )
    print_row(*["---"] * 3)
    for name, runner in runners.items():
        seconds[name] = measure_cpu_seconds(partial(runner, image), 3 * repeat_count)
        print_row(
            name,
            f"{1000 * seconds[name]:.1f}",
            describe_difference(runner(image), expected_outputs),
        )
    print_speedup(seconds)


def segment_with_runtime(runtime_name, slide_path, output_directory):
    """Run `segment_nuclei` in this process, with the network on `runtime_name`."""
    create_runner = runtime._load_network = cache(RUNNER_FACTORIES[runtime_name])
    # Worker processes would not see the replaced runtime.
    process_settings.prepare_process()
    with start_thread_cluster(1) as client:
        wsi.segment_nuclei(slide_path, output_directory, client=client)
    if not create_runner.cache_info().currsize:
        raise SystemExit(f"the run did not use {runtime_name}")


def measure_run(runtime_name, slide_path):
    """Return the CPU seconds and the nuclei table of a whole run in a new process."""
    output_directory = reset_scratch_directory("inference")
    arguments = "--run", runtime_name, slide_path, output_directory
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    process = subprocess.run(
        [sys.executable, "-m", "benchmarks.inference", *arguments],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=False,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if process.returncode:
        raise SystemExit(f"the run with {runtime_name} failed:\n{process.stderr}")
    nuclei = wsi.open_results(output_directory)[slide_path.stem].table("nuclei")
    return sum(after[:2]) - sum(before[:2]), nuclei.sort_values("id", ignore_index=True)


def benchmark_runs(runtime_names, slide_path, repeat_count):
    """Print the minimum CPU time of each runtime on `slide_path`, and compare the tables."""
    samples, tables = {name: [] for name in runtime_names}, {}
    # Interleaved, so that a change in load affects every runtime. The first round fills the caches.
    for _ in range(repeat_count):
        for name in runtime_names:
            seconds, tables[name] = measure_run(name, slide_path)
            samples[name].append(seconds)
    print_row(
        f"whole run on {slide_path.name}",
        "min CPU s",
        "max",
        "nuclei",
        f"table against {REFERENCE}",
    )
    print_row(*["---"] * 5)
    for name, table in tables.items():
        comparison = "equal" if table.equals(tables[REFERENCE]) else "differs"
        print_row(name, min(samples[name]), max(samples[name]), len(table), comparison)
    print_speedup({name: min(values) for name, values in samples.items()})


def run_benchmarks(is_quick):
    """Benchmark the network alone, then whole runs."""
    # Imported here, so that the measured processes do not pay for it.
    from benchmarks import inputs

    runtime_names, repeat_count = list_available_runtimes(), 1 if is_quick else REPEAT_COUNT
    height, width = QUICK_BLOCK_SHAPE if is_quick else BLOCK_SHAPE
    benchmark_network(
        runtime_names, inputs.load_dense_nuclei_pattern()[:height, :width], repeat_count
    )
    if is_quick:
        slide_paths = [
            inputs.build_repeated_slide(
                "inference-quick",
                inputs.load_dense_nuclei_pattern,
                (2048, 2048),
                levels=2,
                filled_fraction=0.25,
            )
        ]
    else:
        slide_paths = [PANCREAS, inputs.build_dense_slide()]
    for slide_path in slide_paths:
        benchmark_runs(runtime_names, slide_path, repeat_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--quick", action="store_true", help="check on a small input")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        segment_with_runtime(*options.run)
    else:
        run_benchmarks(options.quick)
