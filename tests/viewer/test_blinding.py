"""Browser tests of the record of outlines that a reviewer saw on a slide's own page."""

import pytest
from playwright.sync_api import expect

from tests.helpers import get_json, save_corrections
from tests.viewer.test_counting import click_in_frame, create_sample


@pytest.mark.parametrize("is_named", [True, False])
def test_only_fields_whose_outlines_were_displayed_are_unblinded(
    output_directory, open_session, is_named
):
    _, sample = create_sample(output_directory, 2)
    boxes = (100, 100, 300, 300), (3000, 2400, 3200, 2600)
    frames = [f.model_copy(update={"box": b}) for f, b in zip(sample.frames, boxes, strict=True)]
    (sample_id,) = save_corrections(
        output_directory, None, sample.model_copy(update={"frames": tuple(frames)})
    )
    with open_session(output_directory, "Ann" if is_named else None) as user:
        page = user.open_page("slide", slide="ihc", x=200, y=200, zoom=0, layers='{"vessels":""}')
        expect(page.locator(".outlines canvas[data-objects]").first).to_be_attached()
        expect(page.locator(".outlines canvas:not([data-objects])")).to_have_count(0)
        user.enter_reviewer("Ann")
        user.open_page("count", id=sample_id)
        user.expect_text("aside .notice", "Marks that you save now are not blind")
        for who, expected in ("Ann", [False, True]), ("Bob", [True, True]):
            fields = get_json(user.address, "sample", id=sample_id, who=who)["fields"]
            assert [field["is_blind"] for field in fields] == expected
        for number in 1, 2:
            user.expect_text(".position", f"Field {number} of")
            expect(page.locator("aside:not([inert])")).to_be_attached()
            click_in_frame(user, 0.5, 0.5)
            page.keyboard.press("Enter")
        user.expect_text(".paragraph", "The marks of 1 frame were made or changed after")
