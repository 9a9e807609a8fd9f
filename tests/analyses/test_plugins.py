"""The plugin example of docs/own-analyses.md, installed through its entry point."""

import os
import tomllib
from functools import partial
from importlib import import_module

import pandas as pd
import pytest
import shapely

from tests.helpers import run_cli, write_regions, write_small_slide
from tests.manual_pages import list_blocks, read_page
from wsi import analyses

PAGE = read_page("own-analyses.md")


def test_entry_point_registers_plugin_analysis(cli_runner, tmp_path):
    (dist_info := tmp_path / "site/darkness-1.dist-info").mkdir(parents=True)
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: darkness\nVersion: 1\n")
    ((group, entry_points),) = tomllib.loads(list_blocks(PAGE, "toml")[0])["project"][
        "entry-points"
    ].items()
    (dist_info / "entry_points.txt").write_text(f"[{group}]\ndark = {entry_points['dark']}\n")
    (tmp_path / "site/darkness.py").write_text(list_blocks(PAGE, "py")[0], "utf-8")
    for seed, name in enumerate("ab"):
        write_small_slide(tmp_path / f"{name}.tif", seed)
        write_regions(
            tmp_path / f"{name}.json", ("Tumor", shapely.box(0, 0, 100 + 150 * seed, 300))
        )
    (tmp_path / "cohort.csv").write_text("image,patient,roi\na.tif,P1,a.json\nb.tif,P1,b.json")
    (tmp_path / "job.toml").write_text(
        'command = "dark"\ninputs = "cohort.csv"\nout = "out"\ndarker_than = 130'
    )
    run_with_plugin = partial(
        run_cli, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )

    assert "Measure the area of very dark" in run_with_plugin("--help").stdout
    assert "darker_than = 100" in run_with_plugin("parameters", "dark").stdout
    assert (
        "a: dark_share"
        in run_with_plugin("dark", "cohort.csv", "-o", "out", "--darker-than", 130).stdout
    )
    assert "2 of 2 slides were done already" in run_with_plugin("run", "job.toml").stderr
    regions = pd.read_csv(tmp_path / "out/regions.csv")
    (patient,) = pd.read_csv(tmp_path / "out/patients.csv").to_dict("records")
    assert patient["dark_share"] == pytest.approx(
        regions["dark_mm2"].sum() / regions["tissue_mm2"].sum()
    )
    assert patient["dark_share"] > 0
    for page in "report.html", "a/dark.html":
        assert "Dark share" in (tmp_path / "out" / page).read_text("utf-8")
    assert "a/export/dark.csv" in run_with_plugin("export", "out", "--format", "csv").stdout
    edited_code = list_blocks(PAGE, "py")[0].replace("analyses.total", "lambda rows, name: 123.0")
    (tmp_path / "site/darkness.py").write_text(edited_code, "utf-8")
    run_with_plugin("status", "out")
    assert pd.read_csv(tmp_path / "out/patients.csv")["dark_mm2"].tolist() == [123]
    assert "dark is not installed" in cli_runner("status", tmp_path / "out").stderr


def test_combine_example_counts_the_rows_of_all_parts(tmp_path, client, monkeypatch):
    probe = """
    def reduce(self, work, parts):
        COUNTS.append(work.combined)
        return super().reduce(work, parts)


COUNTS = []
"""
    source = "\n\n".join(list_blocks(PAGE, "py")) + probe
    (tmp_path / "counting.py").write_text(source.replace("darkness:Dark", "counting:Counting"))
    monkeypatch.syspath_prepend(tmp_path)
    counting = import_module("counting")
    slide = write_small_slide(tmp_path / "a.tif", side=600)
    analyses.analyse(counting.ANALYSIS, slide, tmp_path / "out", {"tile": 256, "client": client})
    assert [len(pd.read_parquet(tmp_path / "out/a/dark.parquet"))] == counting.COUNTS
    assert counting.COUNTS[0] > 0
