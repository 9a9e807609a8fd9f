"""Browser tests of the slide image and its overlay layers."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image
from playwright.sync_api import expect

import wsi
from tests.helpers import (
    get_json,
    save_corrections,
    write_small_slide,
)
from tests.viewer.browser_session import IS_DRAWN
from wsi.io.edits import VesselEdit


def test_slide_page_renders_layers_inspects_objects_and_restores_url_state(
    he_slide, working_directory, open_session
):
    wsi.segment_nuclei(he_slide, "out", no_report=True)
    wsi.map_tiles(
        lambda tile: {"red": tile.rgb[..., 0].mean()},
        he_slide,
        "out",
        name="redness",
        size=128,
        no_report=True,
    )
    results = wsi.map_tiles(
        lambda tile: tile.rgb[::4, ::4], he_slide, "out", name="small", size=512, no_report=True
    )
    nucleus = results["he"].table("nuclei").nlargest(1, "area_um2").iloc[0]
    outline_point = nucleus["geometry"].exterior.coords[3]
    with open_session("out") as user:
        page = user.open_page("slide", slide="he", x=750, y=650, zoom=-3)
        user.expect_text(".layer", "per mm²")
        expect(page.locator(".heatmap img.leaflet-tile-loaded").first).to_be_attached()
        expect(page.locator(".overview img")).to_be_visible()
        expect(page.locator(".scale-bar")).to_have_text("500 µm")
        assert page.locator(".scale-bar").bounding_box()["width"] == pytest.approx(125)

        # Outlines must be drawn at a fractional zoom that rounds to min_zoom.
        min_zoom = get_json(user.address, "object_style", slide="he", table="nuclei")["min_zoom"]
        user.open_page(
            "slide", slide="he", x=750, y=650, zoom=min_zoom - 0.3, layers='{"nuclei": ""}'
        )
        page.wait_for_function(IS_DRAWN, arg=user.to_screen_point(*outline_point))
        page.wait_for_timeout(500)
        assert page.evaluate(IS_DRAWN, user.to_screen_point(*outline_point))

        user.open_page("slide", slide="he", x=nucleus["x"], y=nucleus["y"], zoom=0)
        page.get_by_label("Redness", exact=True).uncheck()
        page.get_by_role("button", name="Zoom in").click()
        expect(page.locator(".scale-bar")).to_have_text("20 µm")
        expect(page.locator("canvas[data-objects]:not([data-objects='0'])").first).to_be_attached()
        page.wait_for_function(IS_DRAWN, arg=user.to_screen_point(*outline_point))
        assert not page.evaluate(IS_DRAWN, user.to_screen_point(nucleus["x"], nucleus["y"]))
        user.click_point(nucleus["x"], nucleus["y"])
        user.expect_text(".object", f"ID{nucleus['id']:,}")
        user.expect_text(".object", "Area, µm²")
        page.get_by_label("Colour Nuclei by").select_option("area_um2")
        expect(page.locator(".layer .color-bar")).to_be_visible()
        for layer in ("Tissue", "Small map"):
            page.get_by_label(layer, exact=True).check()
        page.get_by_label("Colour Small map by").select_option("small 2")
        expect(page.locator(".shape-tissue")).to_be_attached()
        user.save_screenshot("nuclei")
        expected_state = user.url_state
        page.reload()
        expect(page.get_by_label("Colour Nuclei by")).to_have_value("area_um2")
        expect(page.locator(".heatmap img.leaflet-tile-loaded").first).to_be_attached()
        assert user.url_state == expected_state


def test_viewer_opens_standalone_slide_and_results_with_missing_slide_file(
    tma_output_directory, open_session
):
    with open_session("tma.tif", reviewer=None) as user:
        expect(user.page.locator(".viewport")).to_have_attribute("data-image", "loaded")
        expect(user.page.locator("nav")).to_be_hidden()
    wsi.grade("tma.tif", tma_output_directory, tma_map="map.csv", tma_orientation="identity")
    Path("tma.tif").unlink()
    with open_session(tma_output_directory) as user:
        page = user.open_page("slide", slide="tma", core="A1")
        user.expect_text(".slide-unavailable", "cannot be opened")
        expect(page.locator(".shape-annotations").first).to_be_attached()
        user.expect_text(".review-card", "Gleason score")
        user.save_screenshot("slide-unavailable")
        user.click_button("3+5")
        user.expect_text(".review-card", "scored 3+5")


def test_hidden_class_applies_at_fractional_zoom_and_in_a_copied_link(
    study_directory, open_session, open_tab
):
    nuclei = wsi.open_results(study_directory)["he"].table("nuclei")
    nuclei = nuclei.query("400 < x < 1100 and 350 < y < 950")
    # An isolated nucleus of each class, so that no neighbor's outline is at the tested pixels.
    is_isolated = [shapely.dwithin(nuclei["geometry"], g, 5).sum() == 1 for g in nuclei["geometry"]]
    examples = nuclei[is_isolated].groupby("cell_type")["geometry"].first()
    (hidden_class, hidden), (_, visible), *_ = examples.items()

    def check_outlines(session):
        visible_point, hidden_point = (
            session.to_screen_point(*shape.exterior.coords[0]) for shape in (visible, hidden)
        )
        session.page.wait_for_function(IS_DRAWN, arg=visible_point)
        expect(session.page.locator(".outlines canvas:not([data-objects])")).to_have_count(0)
        assert not session.page.evaluate(IS_DRAWN, hidden_point)
        expect(session.page.locator(".error")).to_have_count(0)

    with open_session(study_directory) as user:
        page = user.open_page("slide", slide="he", x=750, y=650, zoom=-0.37)
        page.wait_for_function(IS_DRAWN, arg=user.to_screen_point(*hidden.exterior.coords[0]))
        user.click_button(hidden_class)
        check_outlines(user)
        (colleague := open_tab()).page.goto(page.url)
        expect(colleague.get_button(hidden_class)).to_have_attribute("aria-pressed", "false")
        check_outlines(colleague)


def read_heat_map(user):
    """Return the RGBA pixels of the first heat map tile that the page displays."""
    tile = user.page.locator(".heatmap img.leaflet-tile-loaded").first
    content = user.page.request.get(user.origin + tile.get_attribute("src")[1:]).body()
    return np.asarray(Image.open(io.BytesIO(content)))


def test_heat_map_follows_hidden_classes_and_coloring(study_directory, open_session):
    classes = wsi.open_results(study_directory)["he"].table("nuclei")["cell_type"].value_counts()
    with open_session(study_directory) as user:
        page = user.open_page("slide", slide="he", x=750, y=650, zoom=-3)
        scale = page.locator(".legend", has_text="per mm²")
        total_text = scale.inner_text()
        user.click_button(classes.index[0])
        expect(scale).not_to_have_text(total_text, use_inner_text=True)
        high, total_high = (
            int(text.split()[1].replace(",", "")) for text in (scale.inner_text(), total_text)
        )
        assert high < total_high

        def get_class_colors():
            rgba = read_heat_map(user)
            return {"rgb({}, {}, {})".format(*rgb) for rgb in rgba[rgba[..., 3] > 0, :3]}

        page.get_by_label("Colour Nuclei by").select_option("cell_type")
        user.expect_text(".layer", "most frequent class")
        swatch = user.get_button(classes.index[0]).locator("i")
        color = swatch.evaluate("(swatch) => swatch.style.background")
        assert color in get_class_colors()
        user.save_screenshot("class-map")
        swatch.click()
        expect(page.locator(".heatmap img[src*=hidden]").first).to_be_attached()
        assert get_class_colors() and color not in get_class_colors()


def test_added_vessels_barely_change_the_heat_map(output_directory, open_session):
    with open_session(output_directory) as user:
        page = user.open_page("slide", slide="ihc", x=1800, y=1500, zoom=-4)
        before = (
            read_heat_map(user),
            get_json(user.address, "density_scale", slide="ihc", table="vessels"),
        )
        points = [(300, 300), (1800, 1500), (3200, 2600)]
        save_corrections(output_directory, "ihc", *(VesselEdit(add=True, at=at) for at in points))
        assert wsi.review(output_directory)["ihc"].table("vessels")["reviewed"].sum() >= 2
        page.reload()
        after = (
            read_heat_map(user),
            get_json(user.address, "density_scale", slide="ihc", table="vessels"),
        )
    assert after[1]["limits"] == pytest.approx(before[1]["limits"], rel=0.03)
    assert np.abs(after[0].astype(int) - before[0]).mean() < 1


def test_slide_that_is_moved_while_open_shows_a_remedy(working_directory, open_session):
    wsi.segment_nuclei(write_small_slide("a.tif", 0, 1200), "out", no_report=True)
    with open_session("out") as user:
        page = user.open_page("slide", slide="a", x=600, y=600, zoom=-2)
        expect(page.locator(".overview img")).to_be_visible()
        shutil.move("a.tif", "b.tif")
        for zoom in ("-1.00", "0.00"):
            page.get_by_role("button", name="Zoom in").click()
            page.wait_for_url(f"**zoom={zoom}*")
        user.expect_text(".slide-unavailable", "a.tif does not exist. Move the file back, or run")
        user.save_screenshot("slide-moved")
        wsi.segment_nuclei("b.tif", "out", no_report=True)
        user.click_button("Try again")
        expect(page.locator(".viewport")).to_have_attribute("data-image", "loaded")
        expect(page.locator(".slide-unavailable")).to_be_hidden()


def test_hot_spots_are_numbered_listed_and_named_after_their_measures(
    study_directory, open_session
):
    results = wsi.open_results(study_directory)
    summary = results.summary.set_index("slide").loc["ihc"]
    (field,) = results["ihc"].table("hotspots").query("kind == 'unsplit'").itertuples()
    with open_session(study_directory) as user:
        page = user.open_page("slide", slide="ihc")
        user.expect_text(".landmark-label", "1")
        hot_spots = page.locator(".landmark", has_text="Hot spot")
        densities = [
            float(t.removesuffix("/mm²")) for t in hot_spots.locator(".muted").all_inner_texts()
        ]
        assert np.mean(densities) == pytest.approx(summary["hotspot_mvd_per_mm2"], abs=0.5)
        user.save_screenshot("hot-spots")
        entry = page.locator(".landmark", has_text="Weidner field")
        expect(entry).to_contain_text(f"{summary['weidner_mvd_per_mm2']:.0f}/mm²")
        entry.click()
        center = [float(user.url_state[axis]) for axis in "xy"]
        assert center == pytest.approx([field.x, field.y], abs=3)
