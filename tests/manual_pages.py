"""Execution of the code blocks of the manual's pages."""

import re
import shlex

from tests.helpers import ROOT
from wsi.cli.commands import build_app


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def list_blocks(text, language):
    """Return the fenced blocks of `text` that have `language`."""
    return re.findall(rf"```{language}\n(.*?)```", text, re.S)


def run_blocks(text):
    """Run the commands and the programs of `text` in order, and return the programs' variables."""
    variables = {}
    for language, code in re.findall(r"```(sh|py)\n(.*?)```", text, re.S):
        if language == "py":
            exec(code, variables)
            continue
        for line in code.splitlines():
            arguments = shlex.split(line)[1:]
            assert not build_app(arguments)(arguments, standalone_mode=False), line
    return variables
