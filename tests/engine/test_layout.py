"""The division of a host's cores and GPUs among worker processes."""

import pytest

from wsi.engine import gpus, layout

GIB = 2**30


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (None, ["GPU-aaaa", "GPU-bbbb"]),
        ("1", ["1"]),
        ("1, 0", ["1", "0"]),
        ("0,-1,1", ["0"]),
        ("0,1,2", ["0", "1"]),
        ("MIG-c,MIG-d,MIG-e", ["MIG-c", "MIG-d", "MIG-e"]),
        ("", []),
        ("NoDevFiles", []),
    ],
)
def test_list_gpus_follows_cuda_visible_devices(selection, expected, mock_gpus, monkeypatch):
    if selection is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", selection)
    assert gpus.list_gpus() == expected


def test_host_without_driver_gets_one_process_per_core(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert layout.plan_workers(8, {"GPU": 1}) == (8, 1, {"GPU": 1}, ())


def test_each_gpu_gets_one_process_with_its_fraction_of_the_cores(mock_gpus):
    assert layout.plan_workers(8, {"GPU": 1}) == (2, 4, {"GPU": 4}, tuple(mock_gpus))
    assert layout.plan_workers(1, {"GPU": 1}) == (1, 1, {"GPU": 1}, ("GPU-aaaa",))
    assert layout.plan_workers(8, None) == (8, 1, {}, ())


def test_only_a_small_model_gets_several_processes_per_gpu(mock_gpus):
    assert layout.plan_workers(32, {"GPU": 1}, GIB // 4) == (6, 6, {"GPU": 6}, (*mock_gpus,) * 3)
    assert layout.plan_workers(8, {"GPU": 1}, GIB // 4)[:2] == (2, 4)
    assert layout.plan_workers(32, {"GPU": 1}, 2 * GIB)[:2] == (2, 8)
    assert layout.plan_workers(32, {"GPU": 1})[:2] == (2, 8)


@pytest.mark.parametrize(("state_gib", "expected"), [(0.1, (16, 1)), (1.2, (5, 3)), (5, (1, 16))])
def test_threads_share_a_model_that_does_not_fit_once_per_core(state_gib, expected, monkeypatch):
    monkeypatch.setattr(layout, "MEMORY_LIMIT", 32 * GIB)
    assert layout.plan_workers(16, None, int(state_gib * GIB))[:2] == expected
