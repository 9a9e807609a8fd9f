"""The interface that the engine runs: plan an item, map its parts and reduce them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from wsi.engine.file_access import FileAccesses
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step


@dataclass(frozen=True)
class WorkItem:
    """The client's description of the work on one slide."""

    name: str
    source: str
    """The path of the slide for messages, without credentials."""


@dataclass(frozen=True)
class TaskPlan:
    """The division of an item into parts. It stays on the workers."""

    part_count: int
    parts_directory: str
    """The directory that stores finished parts until the reduce step, so that a run can resume."""


class Workload[ItemT: WorkItem, PlanT: TaskPlan](ABC):
    """A computation that is pickled once, and whose methods run on workers."""

    title: str
    shared_file: str
    """A file that must exist on every worker."""
    resources: Mapping[str, float] | None
    state_bytes = 0
    """The size of a large model that each process loads, and that its threads can share."""
    has_heavy_reduce = False
    """Whether the steps of the reduce do most of the work, even if an item has few parts."""
    runs_user_code: bool
    """Whether it runs user code, which needs separate processes."""
    module_digests: Mapping[str, str]
    """The source digest of each user module that it needs, by module name."""
    preload: str
    """The module that local workers import at startup."""

    @abstractmethod
    def plan_item(self, item: ItemT, /) -> PlanT | None:
        """Divide `item` into parts. Return None if it is already finished."""

    def register_accesses(self, accesses: FileAccesses) -> None:  # noqa: B027
        """Handle the files that the user's modules accessed while a worker imported them."""

    def prepare_storage(self, plan: PlanT, /) -> None:  # noqa: B027
        """Prepare to store the parts of `plan`."""

    def has_remote_input(self, plan: PlanT, /) -> bool:
        """Return whether the parts of `plan` wait for requests that `prefetch_input` can make."""
        return False

    def prefetch_input(
        self, plan: PlanT, indices: Sequence[int], /
    ) -> AbstractContextManager[None]:
        """Fetch the input of the parts `indices`, and return a context for computing them."""
        return nullcontext()

    @abstractmethod
    def compute_part(self, plan: PlanT, index: int, /) -> Part:
        """Compute part `index` of `plan`."""

    @abstractmethod
    def reduce_parts(self, plan: PlanT, parts: Parts, /) -> Any:
        """Combine `parts`. The return value is sent to the client, so it must be small."""

    def build_reduce(self, plan: PlanT, parts: Parts, /) -> Step:
        """Return the last step of the reduce, deterministically and without reading `parts`."""
        return Step(self.reduce_parts, plan, parts)

    def is_current(self, plan: PlanT, part: Part, /) -> bool:
        """Return whether the stored `part` is still valid."""
        return True

    def is_finished(self, plan: PlanT, /) -> bool:
        """Return whether a concurrent run has finished the item of `plan`."""
        return False

    @abstractmethod
    def describe_part(self, plan: PlanT, index: int, /) -> str:
        """Return the location of part `index` as text for an error message."""


type AnyWorkload = Workload[Any, Any]
