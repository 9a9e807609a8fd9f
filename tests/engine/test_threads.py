import threading

import psutil
import pytest

from wsi.engine import host
from wsi.engine.threads import ThreadClient


def test_task_waits_for_its_arguments_without_occupying_a_thread():
    event = threading.Event()
    with ThreadClient(2) as client:
        first = client.submit(lambda: event.wait(10) and 3)
        dependents = client.map(lambda value, factor: value * factor, [1, 2], factor=first)
        client.submit(event.set)
        assert client.gather(dependents) == [3, 6]


def test_tasks_run_by_priority_and_released_tasks_do_not_run():
    order, client = [], ThreadClient(1)
    tasks = [client.submit(order.append, i, priority=p) for i, p in enumerate([-1, 0, -1, 0])]
    tasks.pop().release()
    with client:
        client.gather(tasks)
    assert order == [1, 0, 2]


def test_error_reaches_the_dependent_task():
    with ThreadClient(1) as client:
        dependent = client.submit(abs, client.submit(int, "text"))
        with pytest.raises(ValueError, match="text"):
            dependent.result()
        assert dependent.status != "finished"


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "max 100000", "memory.max": "max"}, False),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, False),
        ({"cpu.max": "250000 100000", "memory.max": "4096"}, True),
        ({"job/cpu.max": "300000 100000", "job/step/memory.high": "4096"}, True),
        (
            {
                "cpu/cpu.cfs_quota_us": "300000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "4096",
            },
            True,
        ),
    ],
)
def test_cgroups_limit_cores_and_memory(tmp_path, monkeypatch, files, is_limited):
    monkeypatch.setattr("os.process_cpu_count", lambda: 8)
    for name, text in (files | {"membership": "0::/job/step"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    expected = (3, 4096) if is_limited else (8, psutil.virtual_memory().total)
    assert host.read_host_limits(tmp_path, tmp_path / "membership") == expected
