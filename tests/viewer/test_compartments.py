"""Browser test of the loop of drawing compartments, training, and correcting the prediction."""

import shapely
from playwright.sync_api import expect

import wsi
from wsi.phantoms import canvas
from wsi.phantoms.tumor import generate_tumor_phantom


def draw_compartment(user, area):
    """Draw a square within `area`, and return it."""
    center, edge = shapely.get_coordinates(shapely.maximum_inscribed_circle(area))
    square = shapely.Point(center).buffer(shapely.LineString([center, edge]).length * 0.9, 1)
    entry_count = user.page.locator(".entry").count()
    user.draw_polygon(square.exterior.coords[:4])
    expect(user.page.locator(".entry")).to_have_count(entry_count + 1)
    return square


def read_class_area(slide, class_name):
    table = wsi.open_results("out")[slide].table("compartments")
    return shapely.union_all(table["geometry"][table["class_name"] == class_name])


def test_compartments_are_drawn_trained_and_corrected_from_a_directory_of_slides(
    working_directory, open_session, run_tasks_in_process
):
    (working_directory / "slides").mkdir()
    areas = {}
    for seed, name in enumerate("abc"):
        phantom = generate_tumor_phantom(seed, (900, 1100))
        canvas.save_slide(f"slides/{name}.tif", phantom.rgb)
        areas[name] = phantom.compartments
    with open_session("out", slides="slides") as user:
        page = user.open_page("compartments")
        page.wait_for_function("() => document.querySelector('.thumbnail img')?.naturalWidth")
        user.click_button("Train and predict")
        user.expect_text("#toast", "training needs polygons of at least 2 classes")
        for link, name in (("Annotate", "a"), ("Next slide", "b")):
            page.get_by_role("link", name=link).click()
            expect(page.locator("aside h1")).to_have_text(name)
            for key, class_name in (("1", "Tumor"), ("2", "Stroma")):
                page.keyboard.press(key)
                draw_compartment(user, areas[name][class_name])

        # An error of the training process is shown on the page.
        page.get_by_label("Class").fill("Fat")
        page.keyboard.press("Enter")
        user.draw_polygon([(500, 400), (560, 400), (560, 460), (500, 460)])
        user.expect_text(".training", "Fat1")
        expect(page.locator(".classes [aria-pressed=true]")).to_have_text("Fat4")
        user.click_button("Train and predict")
        user.expect_text(".training", "Training the model")
        expect(page.locator(".training .error")).to_contain_text("'Fat' covers", timeout=240_000)
        user.click_button("Undo")
        user.expect_text("#toast", "Undone: compartment Fat drawn")

        run_tasks_in_process()
        user.click_button("Train and predict")
        expect(page.locator(".shape-annotations").first).to_be_attached(timeout=240_000)
        expect(page.locator(".training :is(.busy, .error)")).to_have_count(0, timeout=240_000)
        user.expect_text(".training", "Dice is measured on slides left out")
        user.save_screenshot("compartments")
        predicted, expected = read_class_area("c", "Tumor"), areas["c"]["Tumor"]
        assert 2 * (predicted & expected).area / (predicted.area + expected.area) > 0.7

        priorities = wsi.open_results("out").summary.set_index("slide")["annotation_priority"]
        next_slide = page.get_by_role("link", name="Next slide").get_attribute("title")
        assert priorities[next_slide] == priorities.drop("b").max()
        user.open_page("slide", slide="c", tool="t")
        page.get_by_label("Class").fill("stroma")
        page.keyboard.press("Enter")
        square = draw_compartment(user, predicted)
        user.expect_text(".entry", "compartment Stroma drawnapplied")
        assert (read_class_area("c", "Stroma") & square).area > 0.85 * square.area
        user.open_page("compartments")
        user.save_screenshot("compartments-page")
    assert len(list((working_directory / "out").glob("compartments-*.model"))) == 1
