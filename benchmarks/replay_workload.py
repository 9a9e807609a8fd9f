"""A workload whose tasks sleep for recorded durations and return values of recorded sizes.

As a script, it starts that many single-threaded workers: arguments are the address and the count.
"""

import asyncio
import sys
import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from distributed import Worker

from wsi.engine.steps import Step
from wsi.engine.workload import TaskPlan, Workload


class RecordedTask(NamedTuple):
    duration_s: float
    byte_count: int
    dependencies: tuple[int, ...] = ()


def replay_task(task, *_):
    time.sleep(task.duration_s)
    return np.zeros(task.byte_count, np.uint8)


@dataclass(frozen=True)
class ReplayPlan(TaskPlan):
    payload: np.ndarray


class ReplayWorkload(Workload):
    title, shared_file, preload = "replay", __file__, __name__
    resources, runs_user_code = None, False

    def __init__(self, plan_task, map_durations_s, reduce_tasks, directory):
        self.plan_task, self.map_durations_s = plan_task, map_durations_s
        self.reduce_tasks, self.directory, self.module_digests = reduce_tasks, directory, {}

    def plan_item(self, item):
        return ReplayPlan(len(self.map_durations_s), self.directory, replay_task(self.plan_task))

    def compute_part(self, plan, index):
        time.sleep(self.map_durations_s[index])
        return {}

    def build_reduce(self, plan, parts):
        steps = []
        for task in self.reduce_tasks:
            steps.append(Step(replay_task, task, [steps[index] for index in task.dependencies]))
        return steps[-1]

    def reduce_parts(self, plan, parts):
        raise AssertionError("build_reduce does not use it")

    def describe_part(self, plan, index):
        return ""


async def run_workers(address, count):
    options = {"nthreads": 1, "memory_limit": None, "host": "127.0.0.1"}
    workers = [
        await Worker(address, dashboard_address="127.0.0.1:0", **options) for _ in range(count)
    ]
    await asyncio.gather(*(worker.finished() for worker in workers))


if __name__ == "__main__":
    asyncio.run(run_workers(sys.argv[1], int(sys.argv[2])))
