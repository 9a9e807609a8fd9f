"""A workload of no-op tasks, for measuring the overhead of the scheduler and the client."""

from benchmarks.common import SCRATCH
from wsi.engine.workload import TaskPlan, Workload

TASKS_PER_SLIDE = 400
"""The number of tiles of a slide with 400 mm² of tissue."""


class NoOpWorkload(Workload):
    title, shared_file, preload = "idle", __file__, __name__
    resources, runs_user_code = None, False

    def __init__(self):
        self.module_digests = {}

    def plan_item(self, item):
        return TaskPlan(TASKS_PER_SLIDE, f"{SCRATCH}/idle/{item.name}")

    def compute_part(self, batches, index):
        return {}

    def reduce_parts(self, batches, parts):
        pass

    def describe_part(self, batches, index):
        return ""
