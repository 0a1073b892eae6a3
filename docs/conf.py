"""Sphinx's settings. The pages stay plain Markdown: what only the site needs is added here."""

import re
import sys
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"
sys.path.insert(0, str(README.parent))  # the checkout's docstrings, not an installed copy's

project = html_title = "mhc_np"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.katex"]

myst_enable_extensions = ["dollarmath"]
myst_fence_as_directive = ["math"]
myst_heading_anchors = 4
highlight_language = "text"

# KaTeX's own style sheet and fonts would come from the network. MathML needs neither.
katex_options = 'output: "mathml"'
katex_css_path = "site.css"

default_role = "py:obj"
autodoc_typehints = "none"  # the docstrings give shapes, which say more
autodoc_default_options = {"members": True}
napoleon_use_ivar = True
napoleon_use_param = napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_copy_source = html_show_copyright = False

DOCSTRINGS = "".join(
    f"\n## `{module}`\n\n```{{eval-rst}}\n.. automodule:: {module}\n```\n"
    for module in (
        "mhc_np",
        *(f"mhc_np.{m}" for m in ("diagnostics", "relatives", "verify", "bench")),
    )
)


def home_page():
    """The README, with a sidebar of the pages in each of its manual's tables."""
    text = README.read_text("utf-8").replace("](docs/", "](").replace("](mhc_np/", "](../mhc_np/")
    lines = [text]
    for group in text.partition("\n## Manual\n")[2].split("\n### ")[1:]:
        pages = re.findall(r"\]\(([\w-]+)\.md\)", group)
        lines += ["```{toctree}", ":hidden:", f":caption: {group.splitlines()[0]}", *pages, "```"]
    return "\n".join(lines)


def complete_page(app, name, source):
    source[0] = source[0].replace("](../README.md", "](index.md")
    if name == "index":
        app.env.note_dependency(README)
        source[0] = home_page()
    elif name == "api":
        source[0] += DOCSTRINGS


def skip_tuple_fields(app, what, name, member, skip, options):
    """Their class's docstring describes them."""
    return (member.__doc__ or "").startswith("Alias for field number") or None


def setup(app):
    app.connect("autodoc-skip-member", skip_tuple_fields)
    app.connect("source-read", complete_page)
