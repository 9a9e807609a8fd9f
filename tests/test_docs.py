"""The code examples, commands and relative links of the documentation."""

import re
import shlex

import pytest
import typer

from tests.helpers import ROOT, write_small_slide
from tests.manual_pages import list_blocks
from wsi.cli.commands import build_app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{i}": code
    for page in PAGES
    for i, code in enumerate(list_blocks(page.read_text("utf-8"), "python"))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_python_example_completes(name, working_directory):
    if "import torch" in EXAMPLES[name]:
        pytest.importorskip("torch")
    write_small_slide(working_directory / "slides/a.tif", side=600)
    exec(EXAMPLES[name], {"__name__": "example"})
    (summary,) = working_directory.glob("*/summary.csv")
    assert "\na,done," in summary.read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_have_the_documented_options(page):
    script = "".join(list_blocks(page.read_text("utf-8"), "sh"))
    for line in re.findall(r"(?:^|&& )wsi ([^&\n]+)", script, re.M):
        name, *arguments = shlex.split(re.sub(r"[][]", "", line), comments=True)
        command = typer.main.get_command(build_app([name])).commands[name]
        options = {text for p in command.params for text in (*p.opts, *p.secondary_opts)}
        assert {text for text in arguments if text.startswith("-")} <= options, line
