"""Call functions of any wsi version on a cluster, and print the tasks of each call as JSON.

Arguments: the scheduler's address, and a JSON list of [function name, *positional arguments].
"""

import json
import pickle
import sys
import time
from pathlib import Path

from distributed import Client, WorkerPlugin
from distributed.threadpoolexecutor import ThreadPoolExecutor

import wsi


class TaskRecorder(WorkerPlugin):
    """Records the tasks of a worker. They run one at a time, so their durations are unbiased."""

    name = "recorder"

    def setup(self, worker):
        self.worker, self.tasks = worker, []
        worker.executors["default"] = ThreadPoolExecutor(1)
        # Reset the peak resident memory.
        Path("/proc/self/clear_refs").write_text("5")

    def transition(self, key, start, finish, **_):
        if (start, finish) != ("executing", "memory"):
            return
        task, buffers = self.worker.state.tasks[key], []
        pickled = pickle.dumps(self.worker.data[key], 5, buffer_callback=buffers.append)
        self.tasks.append(
            {
                "key": str(key),
                "is_map": isinstance(key, tuple),
                "dependencies": [str(dependency.key) for dependency in task.dependencies],
                "byte_count": len(pickled) + sum(buffer.raw().nbytes for buffer in buffers),
                **{name: task.startstops[-1][name] for name in ("start", "stop")},
            }
        )


def collect_records(dask_worker):
    status = Path("/proc/self/status").read_text()
    return dask_worker.plugins["recorder"].tasks, int(status.split("VmHWM:")[1].split()[0]) / 1000


def record_call(client, function_name, *arguments):
    client.register_plugin(TaskRecorder())
    start = time.time()
    result = getattr(wsi, function_name)(*arguments, client=client)
    stop = time.time()
    if failures := getattr(result, "failed", None):
        raise SystemExit(f"{function_name} failed: {failures}")
    task_lists, peaks_mb = zip(*client.run(collect_records).values(), strict=True)
    tasks = sorted((task for tasks in task_lists for task in tasks), key=lambda task: task["stop"])
    return {"start": start, "stop": stop, "peak_mb": max(peaks_mb), "tasks": tasks}


if __name__ == "__main__":
    with Client(sys.argv[1]) as cluster_client:
        print(json.dumps([record_call(cluster_client, *call) for call in json.loads(sys.argv[2])]))
