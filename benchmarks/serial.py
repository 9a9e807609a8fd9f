"""The serial part of one large slide, and its simulated speed-up on 64 workers.

Each function really runs on two workers, which record their tasks. They and the client have already
processed a slide, so starting processes and importing are excluded. The tasks are then
replayed through the engine on a real scheduler and 64 real workers: each sleeps for its
recorded duration, and returns a value of its recorded size. The replay shares this machine's cores
and loopback, and does not model the contention of 64 workers for a file system.

The slide has 20,000 px a side; with --full, 100,000 px, which takes about 15 minutes. Other
arguments select among: mvd, nuclei (with its export).
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from distributed import Client

from benchmarks import inputs
from benchmarks.cluster import start_cluster, start_process, start_scheduler
from benchmarks.common import (
    ROOT,
    SOURCES,
    build_python_command,
    print_row,
    reset_scratch_directory,
)
from benchmarks.replay_workload import RecordedTask, ReplayWorkload
from wsi.engine import execution
from wsi.engine.workload import WorkItem

WORKER_COUNT, PROCESS_COUNT = 64, 2
WARM_UP_SIDE = 8192
FUNCTIONS = {"mvd": "measure_mvd", "nuclei": "segment_nuclei"}


class Recording(NamedTuple):
    client_s: float
    """The time in the client before the first task and after the last."""
    plan_task: RecordedTask
    map_durations_s: list[float]
    reduce_tasks: list[RecordedTask]
    peak_mb: float

    @classmethod
    def from_record(cls, record):
        tasks = record["tasks"]
        map_tasks = [task for task in tasks if task["is_map"]]
        plan_task = next(task for task in tasks if task["key"] in map_tasks[0]["dependencies"])
        later_tasks = tasks[tasks.index(map_tasks[-1]) + 1 :]
        indices = {task["key"]: index for index, task in enumerate(later_tasks)}

        def convert_task(task):
            dependencies = tuple(indices[key] for key in task["dependencies"] if key in indices)
            return RecordedTask(task["stop"] - task["start"], task["byte_count"], dependencies)

        return cls(
            plan_task["start"] - record["start"] + record["stop"] - tasks[-1]["stop"],
            convert_task(plan_task),
            [task["stop"] - task["start"] for task in map_tasks],
            list(map(convert_task, later_tasks)),
            record["peak_mb"],
        )

    def compute_reduce_path_s(self):
        """Return the duration of the longest chain of steps."""
        end_times = []
        for task in self.reduce_tasks:
            start = max((end_times[index] for index in task.dependencies), default=0)
            end_times.append(start + task.duration_s)
        return end_times[-1]


def record_command(source, command, side):
    """Return the `Recording` of `command`, and for nuclei that of the export, by name."""
    directory, calls = reset_scratch_directory("serial"), []
    # A small slide comes first, so that modules and kernels are loaded.
    for slide_side in (WARM_UP_SIDE, side):
        slide, out = inputs.build_giant_slide(command, slide_side), directory / str(slide_side)
        calls.append([FUNCTIONS[command], str(slide), str(out)])
        calls += [["export", str(out)]] * (command == "nuclei")
    prefix = ["env", f"PYTHONPATH={source}"]
    script = [*build_python_command(source), ROOT / "benchmarks/record_tasks.py"]
    # With four threads in all, the engine runs the steps of a reduce as separate tasks.
    with start_cluster(["0,1"] * 2, threads=2, prefix=prefix) as (address, _):
        records = json.loads(subprocess.check_output([*script, address, json.dumps(calls)]))
    reset_scratch_directory("serial")
    recordings = map(Recording.from_record, records[len(records) // 2 :])
    return dict(zip([command, "GeoJSON export"], recordings, strict=False))


@contextmanager
def start_replay_cluster():
    with ExitStack() as stack:
        address, _ = stack.enter_context(start_scheduler(["env", f"PYTHONPATH={ROOT}"]))
        # The workers of a process would each profile and monitor all of it.
        settings = [
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED=False",
            "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL=1h",
            "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL=1s",
        ]
        command = ["env", *settings, sys.executable, "-m", "benchmarks.replay_workload", address]
        for _ in range(PROCESS_COUNT):
            stack.enter_context(start_process(*command, WORKER_COUNT // PROCESS_COUNT))
        client = stack.enter_context(Client(address))
        client.wait_for_workers(WORKER_COUNT)
        yield client


def replay_recording(client, recording):
    """Return the wall seconds of `recording` on the workers of `client`."""
    directory = reset_scratch_directory("replay").as_posix()
    workload = ReplayWorkload(*recording[1:4], directory)
    start = time.perf_counter()
    execution.run_workload(workload, [WorkItem("a", "")], execution.ClusterOptions(client), print)
    return recording.client_s + time.perf_counter() - start


def benchmark_serial_part(commands, side):
    recordings = {
        f"{name}, {version}": recording
        for version, source in SOURCES.items()
        for command in commands
        for name, recording in record_command(source, command, side).items()
    }
    print(f"A slide of {side} px. Columns marked * are simulated; the others are measured.")
    print_row(
        *("case", "worker MB", "client s", "plan s", "map s", "reduce s", "its longest chain s"),
        *("total s", f"wall s at {WORKER_COUNT} *", "speed-up *"),
    )
    with start_replay_cluster() as client:
        empty_task = RecordedTask(0, 0)
        replay_recording(client, Recording(0, empty_task, [0] * WORKER_COUNT, [empty_task], 0))
        for name, recording in sorted(recordings.items()):
            phases_s = (
                recording.client_s,
                recording.plan_task.duration_s,
                sum(recording.map_durations_s),
                sum(task.duration_s for task in recording.reduce_tasks),
            )
            total_s, wall_s = sum(phases_s), replay_recording(client, recording)
            values = *phases_s, recording.compute_reduce_path_s(), total_s, wall_s, total_s / wall_s
            print_row(name, round(recording.peak_mb), *(f"{value:.1f}" for value in values))


if __name__ == "__main__":
    benchmark_serial_part(
        [command for command in FUNCTIONS if command in sys.argv] or list(FUNCTIONS),
        100_000 if "--full" in sys.argv else 20_000,
    )
