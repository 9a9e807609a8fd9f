"""The cost of operations on studies of many slides, beside the previous release.

The studies are synthetic: the documents of one analyzed image are copied with other names,
patients and counts, and without result files. Arguments are slide counts.
"""

import json
import subprocess
import sys
import time
import urllib.request

import numpy as np
import psutil

from benchmarks import inputs
from benchmarks.common import (
    SOURCES,
    build_python_command,
    measure_command,
    print_row,
    reset_scratch_directory,
)

# The release takes minutes per command beyond this size.
MAX_RELEASE_SLIDES = 10_000
SLIDES_PER_PATIENT = 2
# Runs the Python statement in argv[2], and prints its CPU seconds and the files opened in argv[1].
_PROBE = """
import sys, time, wsi, wsi.report.cohort
wsi.status, wsi.review
out, paths = sys.argv[1], []
sys.addaudithook(lambda event, args: event == "open" and paths.append(str(args[0])))
def measure(function):
    start, paths[:] = time.process_time(), []
    function()
    print(time.process_time() - start, sum(path.startswith(out) for path in paths))
exec(sys.argv[2])
"""
_VIEWER_REFRESH = """
from pathlib import Path
from wsi.viewer.workspace import Workspace
workspace, record = Workspace(out, None), Path(out, ".wsi/records/s000001.nuclei.json")
record.write_text(record.read_text() + " ")
measure(workspace.refresh_results)
"""


def build_study(source, slide_count):
    """Return a synthetic study of `slide_count` slides in the format of the code at `source`."""
    out = reset_scratch_directory("cohort")
    image = inputs.build_small_images(4) / "0.jpg"
    measure_command(*build_python_command(source), "-m", "wsi", "nuclei", image, "-o", out)
    slide = json.loads((out / ".wsi/slides/0.json").read_text())
    record = json.loads((out / ".wsi/records/0.nuclei.json").read_text())
    for index, factor in enumerate(np.random.default_rng(0).uniform(0.5, 2, slide_count - 1)):
        name, digest = f"s{index:06}", f"{index:016x}"
        patient = f"P{index // SLIDES_PER_PATIENT:06}"
        slide |= {
            "name": name,
            "place": {"source": f"/scans/{name}.svs", "address": digest},
            "listings": [{"patient": patient, "metadata": {"arm": "AB"[index % 4 // 2]}}],
        } | dict.fromkeys(("content", "initial_content", "version"), digest)
        measures = {
            key: type(value)(value * factor) if key.startswith("n_") or "mm2" in key else value
            for key, value in record["measures"].items()
        }
        inputs_field = record["inputs"] | {"file": digest}
        copy = record | {"slide": name, "measures": measures, "inputs": inputs_field}
        (out / f".wsi/slides/{name}.json").write_text(json.dumps(slide))
        (out / f".wsi/records/{name}.nuclei.json").write_text(json.dumps(copy))
    return out


def run_probe(source, out, statement):
    """Return the CPU seconds and the opened file count of `statement`, after imports."""
    command = [*build_python_command(source), "-c", _PROBE, out, statement]
    cpu_s, open_count = subprocess.check_output(command, stderr=subprocess.DEVNULL).split()[-2:]
    return float(cpu_s), int(open_count)


def measure_viewer_start(wsi_command, out):
    """Return the seconds until the viewer has served its table of slides, and its memory in MB."""
    start = time.perf_counter()
    command = [*wsi_command, "view", out, "--port", "0", "--no-browser"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with psutil.Popen(command, **pipes) as server:
        try:
            address = server.stdout.readline().strip()
            listening_s = time.perf_counter() - start
            client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            client.open(f"{address.replace('?token=', '')}/api/cohort").read()
            return listening_s, time.perf_counter() - start, server.memory_info().rss / 1e6
        finally:
            server.terminate()


def measure_study(label, slide_count):
    source = SOURCES[label]
    out = build_study(source, slide_count)
    wsi_command = [*build_python_command(source), "-m", "wsi"]
    images = inputs.build_small_images(4)

    def print_operation(name, arguments, statement):
        usage = measure_command(*wsi_command, *arguments)
        api_cpu_s, open_count = run_probe(source, out, f"measure(lambda: {statement})")
        print_row(label, slide_count, name, usage.cpu_s, api_cpu_s, open_count, int(usage.peak_mb))

    first_usage = measure_command(*wsi_command, "status", out)
    print_row(
        label, slide_count, "first status", first_usage.cpu_s, "", "", int(first_usage.peak_mb)
    )
    print_operation("status", ["status", out], "wsi.status(out)")
    for index in 1, 2:
        (out / f"review{index}.csv").write_text(f"slide,score\ns{index:06},reject\n")
    print_operation(
        "one correction",
        ["review", out, out / "review1.csv"],
        "wsi.review(out, out + '/review2.csv')",
    )
    print_operation(
        "add one slide",
        ["nuclei", images / "1.jpg", "-o", out],
        f"wsi.segment_nuclei('{images}/2.jpg', out)",
    )
    listening_s, table_s, memory_mb = measure_viewer_start(wsi_command, out)
    description = f"viewer: listening after {listening_s:.1f} s, table after {table_s:.1f} s"
    print_row(label, slide_count, description, "", "", "", int(memory_mb))
    if label == "current":
        refresh = run_probe(source, out, _VIEWER_REFRESH)
        print_row(label, slide_count, "viewer, after one record changed", "", *refresh, "")
    rows = "".join(f"s{index:06},accept\n" for index in range(3, slide_count // 10))
    (out / "review.csv").write_text(f"slide,score\n{rows}")
    usage = measure_command(*wsi_command, "review", out, out / "review.csv")
    print_row(label, slide_count, "review a tenth", usage.cpu_s, "", "", int(usage.peak_mb))


def measure_small_images(label, *options):
    """Print the CPU milliseconds that each further 256 px image adds to a run."""
    counts, cpu_seconds = (20, 220), []
    for count in counts[0], *counts:
        arguments = inputs.build_small_images(count), "-o", reset_scratch_directory("cohort")
        command = [*build_python_command(SOURCES[label]), "-m", "wsi", "nuclei", "--stain", "he"]
        cpu_seconds.append(measure_command(*command, *arguments, *options).cpu_s)
    per_image_ms = 1000 * (cpu_seconds[-1] - cpu_seconds[-2]) / (counts[1] - counts[0])
    print_row(label, f"{per_image_ms:.0f} CPU ms for each further 256 px image", *options)


def main():
    print_row("code", "slides", "operation", "CLI CPU s", "API CPU s", "files opened", "peak MB")
    for slide_count in map(int, sys.argv[1:] or (1000, 10_000, 100_000)):
        measure_study("current", slide_count)
        if slide_count <= MAX_RELEASE_SLIDES:
            measure_study("release", slide_count)
    for label in SOURCES:
        measure_small_images(label)
        measure_small_images(label, "--no-report")


if __name__ == "__main__":
    main()
