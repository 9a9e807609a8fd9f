"""Sphinx settings. The source directory is the repository, so that relative links work in both."""

import shutil
from pathlib import Path

from pygments.lexers.special import TextLexer

# The pages of docs/ in each section of the sidebar. A page that is in none fails the build.
_SECTIONS = {
    "Tutorials": "getting-started tumour-mvd bucket-embeddings tma-review",
    "Studies": "inputs slides regions tissue studies viewer corrections results clusters",
    "Analyses": "nuclei mvd grading compartments registration distances embeddings training",
    "Your own code": "own-functions datasets own-analyses",
    "Reference": "parameters columns api performance models",
    "Project": "../CHANGELOG architecture development",
}

project = html_title = "wsi"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "wsi/models/*.model.md"]
exclude_patterns = [".*", "build", "node_modules", "out"]
templates_path = ["_templates"]
myst_heading_anchors = 3
# Smart quotes would turn the "--" of an option into a dash.
smartquotes = False

html_theme = "pydata_sphinx_theme"
html_sidebars = {"**": ["site-navigation"]}
html_theme_options = {"navbar_center": [], "footer_start": [], "footer_end": []}
html_show_sourcelink = False


def _add_navigation(_, page_name, source):
    """Add the directives that would be noise in the Markdown files."""
    if page_name == root_doc:
        for caption, names in _SECTIONS.items():
            pages = "\n".join(f"docs/{name}" for name in names.split())
            source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n{pages}\n```\n"
    elif page_name.endswith(".model"):
        source[0] = f"---\norphan: true\n---\n{source[0]}"


def _write_index(app, error):
    if not error:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.add_lexer("csv", TextLexer)
    app.connect("source-read", _add_navigation)
    app.connect("build-finished", _write_index)
