import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import wsi
from tests.helpers import INJECTION_TEXT, write_small_slide
from wsi.results.cohort import warnings

SVG = "{http://www.w3.org/2000/svg}"


def test_group_option_plots_measures_by_manifest_column(working_directory):
    slides = [write_small_slide(f"{i}.tif", i) for i in range(5)]
    manifest = pd.DataFrame({"slide": slides, "Arm": ["low", "low", "low", INJECTION_TEXT, ""]})
    with pytest.raises(wsi.UsageError, match="no manifest has that column; there are Arm"):
        wsi.segment_nuclei(manifest, "out", group="am")
    wsi.segment_nuclei(manifest, "out", group="arm")
    # The grouping persists in later runs.
    summary = wsi.segment_nuclei(manifest, "out").summary.set_index("slide")
    plot = ElementTree.parse("out/nuclei_per_mm2-by-arm.svg")
    texts = [text.text for text in plot.iter(f"{SVG}text")]
    assert {INJECTION_TEXT, "low", "n = 3", "n = 1", "Nuclei/mm²", "arm (a dot is a slide)"} <= set(
        texts
    )

    # Converting each dot's position by the axis ticks must give its slide's value.
    ticks = [text for text in plot.iter(f"{SVG}text") if text.get("text-anchor") == "end"][::-1]
    heights = [float(tick.get("y")) - 4 for tick in ticks]
    values = [float(tick.text.replace(",", "")) for tick in ticks]
    dots = {dot[0].text: float(dot.get("cy")) for dot in plot.iter(f"{SVG}circle")}
    plotted_values = np.interp(list(dots.values()), heights, values)
    np.testing.assert_allclose(plotted_values, summary["nuclei_per_mm2"][list(dots)], rtol=0.01)
    quartiles = summary["nuclei_per_mm2"][["0", "1", "2"]].quantile([0.5, 0.25, 0.75])
    assert "{:,.0f} ({:,.0f} to {:,.0f})".format(*quartiles) in texts
    page = Path("out/report.html").read_text()
    assert "<img src=x" not in page and ">Slides</text>" in page
    assert page.count("Slides were analysed with wsi") == 1
    assert "On 5 slides, all tissue was analysed. No result was corrected by hand." in page

    manifest = manifest.assign(patient=["P", "P", "Q", "R", "S"], **{"the site": "x"})
    wsi.segment_nuclei(manifest, "out", group="the site")
    (plot_file,) = Path("out").glob("nuclei*.svg")
    assert plot_file.name == "nuclei_per_mm2-by-the_site.svg"
    assert "site (a dot is a patient)" in plot_file.read_text() and "n = 4" in plot_file.read_text()
    assert ">Cores failed<" not in Path("out/report.html").read_text()


def test_merged_methods_text_keeps_opening_sentences_adjacent(tma_output_directory):
    wsi.dearray("tma.tif", tma_output_directory, tma_map="map.csv", tma_orientation="identity")
    page = (tma_output_directory / "report.html").read_text()
    assert f"analysed with wsi {wsi.__version__}. They were resampled" in page
    assert "TMA cores were found" in page


def test_warnings_shared_by_slides_are_grouped():
    warnings_by_slide = {name: [f"only {i} of 3 fit", "pale"] for i, name in enumerate("abc")} | {
        "d": ["odd"]
    }
    shared, per_slide = warnings.group_warnings(warnings_by_slide)
    assert [(line, len(texts)) for line, texts in shared] == [("only … of … fit", 3), ("pale", 3)]
    assert per_slide == {"d": ["odd"]}


def test_page_has_a_captioned_figure_per_core(graded_tma_directory):
    page = (graded_tma_directory / "out/tma/grade.html").read_text()
    names = re.findall(r"<figcaption>([A-C]\d, P\d)<", page)
    assert len(names) == 8 and names[:2] == ["A1, P1", "A2, P2"]


def test_densest_field_is_at_the_maximum_nucleus_density(data_directory, tmp_path, client):
    results = wsi.segment_nuclei(
        data_directory / "formats/CMU-1-Small-Region.svs", tmp_path, client=client
    )
    (slide,) = results.slides.values()
    page = Path(slide.get_url("nuclei.html")).read_text()
    box = re.search(r'viewBox="([^"]+)" role="img" aria-label="Densest nuclei"', page)[1]
    left, top, width, height = map(float, box.split())
    x, y = slide.table("nuclei")[["x", "y"]].to_numpy().T
    nucleus_count = ((x > left) & (x < left + width) & (y > top) & (y < top + height)).sum()
    assert nucleus_count >= 0.9 * np.histogram2d(x, y, [np.arange(0, 4000, width)] * 2)[0].max()
