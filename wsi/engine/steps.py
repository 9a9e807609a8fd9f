"""A reduce as a graph of steps, which run as separate tasks or all in one.

Every worker builds the same graph from the plan, so a task is identified by the index of its step,
and the client handles only indices.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Step:
    """A call of `function`. An argument that is a step, or a list of steps, stands for its value.

    `function` must be deterministic and must not modify its arguments, and its value must be
    picklable.
    """

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments
        self.dependencies = list(dict.fromkeys(_find_steps(arguments)))

    def run(self, value_by_step: Mapping[Step, Any]) -> Any:
        """Call the function, given the values of `dependencies`."""

        def resolve_argument(argument: Any) -> Any:
            if isinstance(argument, Step):
                return value_by_step[argument]
            return list(map(resolve_argument, argument)) if isinstance(argument, list) else argument

        return self.function(*map(resolve_argument, self.arguments))


def _find_steps(arguments: tuple[Any, ...] | list[Any]) -> Iterator[Step]:
    for argument in arguments:
        if isinstance(argument, Step):
            yield argument
        elif isinstance(argument, list):
            yield from _find_steps(argument)


def sort_steps(root: Step) -> list[Step]:
    """Return all steps of `root`, each after its dependencies."""
    sorted_steps: dict[Step, None] = {}

    def visit_step(step: Step) -> None:
        if step not in sorted_steps:
            for dependency in step.dependencies:
                visit_step(dependency)
            sorted_steps[step] = None

    visit_step(root)
    return list(sorted_steps)


def index_dependencies(root: Step) -> tuple[tuple[int, ...], ...]:
    """Return the indices of the dependencies of each step in `sort_steps(root)`."""
    index_by_step = {step: index for index, step in enumerate(sort_steps(root))}
    return tuple(tuple(map(index_by_step.__getitem__, s.dependencies)) for s in index_by_step)


def run_steps(root: Step) -> Any:
    """Compute the value of `root` in this thread, freeing other values after their last use."""
    sorted_steps = sort_steps(root)
    use_counts = Counter(dependency for step in sorted_steps for dependency in step.dependencies)
    value_by_step: dict[Step, Any] = {}
    for step in sorted_steps:
        value_by_step[step] = step.run(value_by_step)
        for dependency in step.dependencies:
            use_counts[dependency] -= 1
            if not use_counts[dependency]:
                del value_by_step[dependency]
    return value_by_step[root]
