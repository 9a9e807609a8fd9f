import threading
from collections import Counter

import fsspec
import pandas as pd
import pytest

import wsi
from tests.helpers import read_slide_table
from wsi import storage
from wsi.engine import driver
from wsi.slides.readers.tiff_page import PageReader


@pytest.fixture
def remote_slide(he_slide):
    file_system = fsspec.filesystem("memory")
    file_system.pipe_file("/prefetching/he.tif", he_slide.read_bytes())
    yield "memory://prefetching/he.tif"
    file_system.rm_file("/prefetching/he.tif")


@pytest.mark.parametrize(("part_count", "thread_count"), [(2, 1), (54, 2), (625, 64), (100, 64)])
def test_tasks_cover_all_parts_and_shrink_to_one(part_count, thread_count):
    groups = driver.group_for_prefetching(range(part_count), thread_count, 0)
    assert [index for group in groups for index in group] == list(range(part_count))
    sizes = list(map(len, groups))
    assert sizes == sorted(sizes, reverse=True)
    assert set(sizes[-2 * thread_count :]) == {1}


def test_remote_slide_needs_fewer_reads_than_parts(
    he_slide, remote_slide, client, tmp_path, monkeypatch
):
    read_counts, read_ranges = Counter(), storage.read_ranges
    is_mapping = threading.Event()
    group_for_prefetching = driver.group_for_prefetching

    def count_reads(url, *ranges):
        read_counts[url] += is_mapping.is_set()
        return read_ranges(url, *ranges)

    def record_groups(indices, *_):
        is_mapping.set()
        read_counts["parts"] = len(indices)
        return group_for_prefetching(indices, 1, 1000)

    monkeypatch.setattr(storage, "read_ranges", count_reads)
    monkeypatch.setattr(driver, "group_for_prefetching", record_groups)
    for name, slide in ("remote", remote_slide), ("local", he_slide):
        wsi.segment_nuclei(slide, tmp_path / name, tile=256, client=client, no_report=True)
    assert read_counts["parts"] > 10
    assert 0 < read_counts[remote_slide] <= read_counts["parts"] / 4 + 2
    pd.testing.assert_frame_equal(
        *(read_slide_table(tmp_path / name, "he", "nuclei") for name in ("remote", "local"))
    )


def test_failed_prefetch_leaves_the_read_to_the_part(remote_slide, client, tmp_path, monkeypatch):
    failed_boxes = []

    def fail_prefetch(_, boxes):
        failed_boxes.extend(boxes)
        raise ConnectionError

    monkeypatch.setattr(PageReader, "prefetch_segments", fail_prefetch)
    results = wsi.segment_nuclei(remote_slide, tmp_path, tile=256, client=client, no_report=True)
    assert failed_boxes and results.summary["n_nuclei"][0] > 100
