"""Results that were computed from different versions of a data file are never mixed."""

import os
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import pytest

import wsi
from tests.helpers import write_small_slide
from wsi import analyses
from wsi.analyses.grade import encoder
from wsi.engine import file_access
from wsi.models import runtime
from wsi.pipeline.fingerprint import compute_fingerprint

pytestmark = pytest.mark.usefixtures("slides")
run_tiles = partial(wsi.map_tiles, out="out", name="f", size=256, no_report=True)


@pytest.fixture
def slides(working_directory):
    return [write_small_slide(f"{name}.tif", seed) for seed, name in enumerate("ab")]


def read_values(results):
    return {name: set(results[name].table("f")["value"]) for name in "ab"}


def write_text(value):
    Path("weights").write_text(str(value))


def read_text(*_):
    return int(Path("weights").read_text())


def write_image(value):
    cv2.imwrite("weights.png", np.full((1, 1), value, np.uint8))


def read_image(*_):
    return int(cv2.imread(os.path.join(".", "weights" + os.extsep + "png"))[0, 0, 0])


def write_onnx(value):
    onnx = pytest.importorskip("onnx")
    weights = onnx.numpy_helper.from_array(np.full(512, value, np.float32), "w")
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [512])
    node = onnx.helper.make_node("Identity", ["w"], ["y"])
    graph = onnx.helper.make_graph([node], "constant", [], [output], [weights])
    model = onnx.helper.make_model_gen_version(
        graph, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    Path("external.bin").unlink(missing_ok=True)
    onnx.save(model, "weights.onnx", save_as_external_data=True, location="external.bin")
    runtime.open_session("weights.onnx")  # Imports onnxruntime with telemetry disabled.


def read_onnx(*_):
    import onnxruntime

    session = onnxruntime.InferenceSession(f"{os.getcwd()}/weights.onnx")
    return int(session.run(None, {})[0][0])


def write_safetensors(value):
    pytest.importorskip("safetensors.numpy").save_file({"w": np.array([value])}, "w.safetensors")


def read_safetensors(*_):
    from safetensors.numpy import load_file

    return int(load_file(Path("w").with_suffix(".safetensors"))["w"][0])


def write_checkpoint(value):
    torch = pytest.importorskip("torch")
    torch.save(torch.tensor(value), "weights.pt")


def read_checkpoint(*_):
    import torch

    return int(torch.load("weights.pt", mmap=True))


@pytest.mark.parametrize(
    ("write_file", "options"),
    [
        (write_text, {"func": lambda tile: tile.state, "setup": read_text}),
        (write_text, {"func": lambda tile: tile.context, "prepare": read_text}),
        (write_text, {"func": read_text}),
        (write_image, {"func": lambda tile: tile.state, "setup": read_image}),
        (write_onnx, {"func": lambda tile: tile.state, "setup": read_onnx}),
        (write_checkpoint, {"func": lambda tile: tile.state, "setup": read_checkpoint}),
        (write_safetensors, {"func": lambda tile: tile.context, "prepare": read_safetensors}),
        (write_text, {"func": lambda t: int(t.state), "setup": partial(np.loadtxt, "weights")}),
    ],
)
def test_changed_file_is_refused_and_rewritten_file_resumes(write_file, options):
    run = partial(run_tiles, **options)
    write_file(1)
    finish_time = run(inputs="a.tif").records[0].finished
    write_file(1)
    assert run(inputs="a.tif").records[0].finished == finish_time
    write_file(2)
    with pytest.raises(wsi.UsageError, match="which your code reads, has changed"):
        run(inputs="b.tif")
    assert run(inputs="b.tif", overwrite=True).summary["status"].tolist() == ["waiting", "done"]
    assert read_values(run(inputs=["a.tif", "b.tif"])) == {"a": {2}, "b": {2}}


def test_partial_results_of_a_failed_run_are_not_reused_with_another_file():
    def fail_on_last_tile(tile):
        assert tile.state == 2 or tile.origin != (256, 256)
        return tile.state

    write_text(1)
    with pytest.raises(wsi.FunctionError):
        run_tiles(fail_on_last_tile, ["a.tif", "b.tif"], setup=read_text)
    write_text(2)
    results = run_tiles(fail_on_last_tile, ["a.tif", "b.tif"], setup=read_text)
    assert read_values(results) == {"a": {2}, "b": {2}}


def test_worker_detects_a_change_after_the_client_has_checked():
    write_text(1)
    run_tiles(read_text, "a.tif")
    deferred_run = run_tiles(read_text, "b.tif", compute=False)
    write_text(2)
    with pytest.raises(wsi.RunStopped, match="weights, which your code reads, differs"):
        deferred_run.compute(scheduler="sync")


def test_output_files_and_slides_are_not_part_of_the_key():
    def write_outputs(tile):
        with open("log", "a") as log:
            log.write(str(np.sum(tile.rgb)))
        cv2.imwrite("debug.png", tile.rgb)
        return 1

    for name in "log", "debug.png":
        Path(name).touch()
    run_tiles(write_outputs, "a.tif", size=512)
    write_small_slide("a.tif", 5)
    results = run_tiles(write_outputs, ["a.tif", "b.tif"], size=512)
    assert read_values(results) == {"a": {1}, "b": {1}}


def test_file_that_a_segmenter_loads_on_first_use_is_part_of_the_key():
    load_label = cache(lambda: read_text())

    def segment_image(rgb):
        return np.full(rgb.shape[:2], load_label() * 0)

    write_text(1)
    wsi.segment_nuclei("a.tif", "out", segmenter=segment_image, no_report=True)
    write_text(2)
    with pytest.raises(wsi.UsageError, match="weights, which your code reads"):
        wsi.segment_nuclei("b.tif", "out", segmenter=segment_image, no_report=True)


def test_key_of_an_onnx_encoder_depends_only_on_its_content():
    def compute_encoder_key(value):
        write_onnx(value)
        return compute_fingerprint(encoder.load_encoder("weights.onnx").encode).key

    assert compute_encoder_key(1) == compute_encoder_key(1) != compute_encoder_key(2)


class ThresholdJob(analyses.Job):
    def setup(self):
        return read_text()

    def reduce(self, work, parts):
        return work.outcome(lambda region: {})


def test_file_that_a_custom_analysis_reads_is_part_of_the_key():
    analysis = analyses.Analysis(
        name="threshold",
        summary="Read a threshold.",
        job=f"{__name__}:ThresholdJob",
        parameters=analyses.RegionParameters,
        options=analyses.TmaOptions,
    )
    write_text(1)
    assert not analyses.analyse(analysis, "a.tif", "out", {"no_report": True}).failed
    write_text(2)
    with pytest.raises(wsi.UsageError, match="weights, which your code reads"):
        analyses.analyse(analysis, "b.tif", "out", {"no_report": True})


def test_files_that_libraries_read_for_themselves_are_not_recorded():
    with file_access.record_accesses() as accesses:
        wsi.open_slide(Path("a").with_suffix(".tif")).plane(0.5).read()
        Path(np.__file__).with_name("py.typed").read_bytes()
    assert list(accesses.compute_digests()) == ["a.tif"]


def test_constants_of_a_library_function_are_checked_once(monkeypatch):
    calls = "".join(f"    np.array('constant {index}')\n" for index in range(50))
    namespace, checked_paths = {"np": np}, []
    exec(compile(f"def build_arrays():\n{calls}", np.__file__, "exec"), namespace)
    monkeypatch.setattr(file_access, "_get_file_version", lambda path: checked_paths.append(path))
    with file_access.record_accesses():
        namespace["build_arrays"]()
    # Once as a constant, and once as the first argument of its call.
    assert checked_paths.count("constant 7") == 2
