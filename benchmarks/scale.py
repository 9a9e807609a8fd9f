"""Scaling with slide size, slide count, worker count and object store latency.

Command-line arguments select among: giant, cohort, workers, latency. With --full, latency
also runs on local workers, and repeats each run three times.
"""

import os
import sys
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import ClassVar

import numpy as np

import wsi
from benchmarks import inputs, no_op_workload
from benchmarks.cluster import start_cluster
from benchmarks.common import (
    NUCLEI_ARGUMENTS,
    PANCREAS,
    SOURCES,
    WSI_COMMAND,
    build_python_command,
    measure_command,
    print_row,
    reset_scratch_directory,
)
from wsi.engine import execution
from wsi.engine.workload import WorkItem


def measure_part_rate(command, out):
    """Run `command` and return the partial results per second that it writes to `out`."""
    time_by_part_count, start = {}, time.perf_counter()

    def record_part_count():
        for directory in out.glob(".wsi/parts/*/*/*"):
            count = sum(name.isdecimal() for name in os.listdir(directory))
            # The count decreases when the partial results are deleted.
            if count > max(time_by_part_count, default=0):
                time_by_part_count[count] = time.perf_counter() - start

    measure_command(*command, on_poll=record_part_count)
    first, last = min(time_by_part_count), max(time_by_part_count)
    return (last - first) / (time_by_part_count[last] - time_by_part_count[first])


def benchmark_giant_slide():
    print_row("case", "objects", "wall s", "CPU s", "peak MB", "client MB")
    for command, count_column in ("mvd", "n_vessels"), ("nuclei", "n_nuclei"):
        slide, out = inputs.build_giant_slide(command), reset_scratch_directory("giant")
        for arguments in (command, slide, "-o", out), ("export", out):
            usage = measure_command(*WSI_COMMAND, *arguments)
            object_count = wsi.open_results(out).summary[count_column][0]
            print_row(arguments[0], object_count, usage, round(usage.client_mb))
    reset_scratch_directory("giant")


def benchmark_cohort():
    print_row("slides", "wall s", "CPU s", "peak MB", "client MB", "rerun, wall s")
    for count in (100, 1000):
        command = [
            *WSI_COMMAND,
            *NUCLEI_ARGUMENTS,
            inputs.build_small_images(count),
            "-o",
            reset_scratch_directory("cohort"),
            "--no-report",
        ]
        usage = measure_command(*command)
        print_row(count, usage, round(usage.client_mb), measure_command(*command).wall_s)


def benchmark_worker_scaling():
    slide = inputs.build_repeated_slide("scaling", inputs.load_dense_nuclei_pattern, (16384, 16384))
    command = [*WSI_COMMAND, "nuclei", slide, "--scheduler"]
    rates = []
    for cores in ("0",), ("0", "1"):
        with start_cluster(cores) as (address, _):
            pinned = ["taskset", "-c", ",".join(cores), *command, address]
            out = reset_scratch_directory("workers")
            rates.append(measure_part_rate([*pinned, "-o", out], out))
    print_row("tiles a second: one pinned worker, two workers, ratio", *rates, rates[1] / rates[0])

    for threads in (2, 1000):
        scheduler_ms, client_ms = _measure_task_overhead(threads)
        print_row(
            f"CPU ms per part on {threads} threads: scheduler, client", scheduler_ms, client_ms
        )
        max_worker_count = 1000 / max(scheduler_ms, client_ms) / rates[0]
        print_row("workers that they keep busy with nuclei", round(max_worker_count))


def _measure_task_overhead(threads):
    """Return the scheduler's and the client's CPU ms per no-op task on `threads` threads."""
    reset_scratch_directory("idle")
    items = [WorkItem(str(index), "") for index in range(max(threads // 10, 5))]
    with start_cluster("0", threads) as (address, scheduler):
        before = np.array([sum(scheduler.cpu_times()[:2]), time.process_time()])
        execution.run_workload(
            no_op_workload.NoOpWorkload(), items, execution.ClusterOptions(scheduler=address), print
        )
        after = sum(scheduler.cpu_times()[:2]), time.process_time()
    return 1000 * (after - before) / (len(items) * no_op_workload.TASKS_PER_SLIDE)


class DelayedS3Handler(BaseHTTPRequestHandler):
    """A mock S3 server for HEAD and ranged GET requests of one object, with 20 ms latency."""

    protocol_version, content, wbufsize = "HTTP/1.1", b"", -1
    # Otherwise a body that follows its headers can wait 40 ms for a delayed acknowledgment.
    disable_nagle_algorithm = True
    requested_ranges: ClassVar[list[slice]] = []

    def do_GET(self):
        time.sleep(0.02)
        first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
        byte_range = slice(int(first), int(last or len(self.content)) + 1)
        body = memoryview(self.content)[byte_range]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", '"1"')
        self.end_headers()
        if self.command == "GET":
            self.requested_ranges.append(byte_range)
            self.wfile.write(body)

    do_HEAD = do_GET
    log_message = partial(lambda *_: None)


def benchmark_store_latency():
    DelayedS3Handler.content = PANCREAS.read_bytes()
    # With the default backlog of 5, concurrent connections would wait for a retransmission.
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), DelayedS3Handler)
    Thread(target=server.serve_forever, daemon=True).start()
    os.environ |= {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_ACCESS_KEY_ID": "x",
        "AWS_SECRET_ACCESS_KEY": "x",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    print_row(
        "case", "disk wall s", "store wall s", "ratio", "peak MB", "requests", "bytes over needed"
    )
    for version, source in SOURCES.items():
        prefix = ["env", f"PYTHONPATH={source}"]
        command = [*build_python_command(source), "-m", "wsi", "nuclei"]
        with start_cluster("01", prefix=prefix) as (address, _):
            _compare_with_disk(f"on a cluster, {version}", [*command, "--scheduler", address])
        if "--full" in sys.argv:
            _compare_with_disk(f"local workers, {version}", command)


def _compare_with_disk(name, command):
    """Print the fastest of several runs from disk and from the mock store."""

    def measure_run(source):
        DelayedS3Handler.requested_ranges = []
        return measure_command(*command, source, "-o", reset_scratch_directory("latency"))

    run_count = 3 if "--full" in sys.argv else 2
    disk, store = (
        min(map(measure_run, [source] * run_count))
        for source in (PANCREAS, "s3://lab/pancreas.tif")
    )
    fetch_counts = np.zeros(len(DelayedS3Handler.content), np.uint8)
    for byte_range in DelayedS3Handler.requested_ranges:
        fetch_counts[byte_range] += 1
    print_row(
        name,
        *(disk.wall_s, store.wall_s, store.wall_s / disk.wall_s, round(store.peak_mb)),
        len(DelayedS3Handler.requested_ranges),
        float(fetch_counts[fetch_counts > 0].mean()),
    )


if __name__ == "__main__":
    benchmarks = {
        "giant": benchmark_giant_slide,
        "cohort": benchmark_cohort,
        "workers": benchmark_worker_scaling,
        "latency": benchmark_store_latency,
    }
    for name, run_benchmark in benchmarks.items():
        if name in (benchmarks.keys() & sys.argv or benchmarks):
            run_benchmark()
