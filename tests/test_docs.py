"""The docs' examples run, and their tables and links are true."""

import doctest
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mhc_np

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- needs peers -->\n)?```(python|pycon|sh)\n(.*?)```", re.DOTALL)


def text_of(page):
    return page.read_text("utf-8")


def run_examples(page, folder, with_peers):
    namespace = {}
    shutil.copytree(ROOT / "docs" / "examples", folder / "docs" / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for needs_peers, language, code in BLOCK.findall(text_of(page)):
        if needs_peers and not with_peers:
            continue
        if language == "python":
            exec(code, namespace)
        elif language == "pycon":
            test = doctest.DocTestParser().get_doctest(code, namespace, page.name, None, 0)
            assert doctest.DocTestRunner().run(test, clear_globs=False).failed == 0
            namespace = test.globs
        elif code.startswith("mhc-np") and ("cc " not in code or shutil.which("cc")):
            subprocess.run(["sh", "-ec", code], env=os.environ | {"PATH": path}, check=True)


@pytest.mark.parametrize(
    ("page", "with_peers"),
    [pytest.param(page, False, id=page.name) for page in PAGES if BLOCK.search(text_of(page))]
    + [
        pytest.param(p, True, marks=pytest.mark.peers) for p in PAGES if "needs peers" in text_of(p)
    ],
)
def test_examples_run(page, with_peers, tmp_path, monkeypatch, restore_threads):
    monkeypatch.chdir(tmp_path)
    run_examples(page, tmp_path, with_peers)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", text_of(page)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(file), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", ["mathematics.md", "residuals.md", "tolerances.md"])
def test_formulas_avoid_what_github_breaks(name):
    text = text_of(ROOT / "docs" / name)
    assert re.findall(r"\$\$|\\operatorname(?!`)", text) == []
    # Markdown would take these for an escape, or for the start of emphasis.
    inline = re.findall(r"\$[^$]+\$", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    assert [formula for formula in inline if re.search(r"\\[^a-zA-Z ]|\W_|\*", formula)] == []


def test_the_table_of_conventions_is_the_code():
    section = text_of(ROOT / "docs/conventions.md").partition("## The names")[2]
    lines = [line for line in section.splitlines() if line[:1] == "|"]
    (_, *fields), _, *rows = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in lines[: len(mhc_np.CONVENTIONS) + 2]
    )
    assert rows == [
        [name, *(str(getattr(rules, field)).removesuffix(".0") for field in fields)]
        for name, rules in mhc_np.CONVENTIONS.items()
    ]


def test_the_readme_lists_every_page():
    listed = re.findall(r"docs/([\w-]+\.md)", text_of(PAGES[0]).partition("## Manual")[2])
    assert sorted([*listed, "index.md"]) == [page.name for page in PAGES[1:]]


def test_the_api_page_has_every_public_name():
    page = text_of(ROOT / "docs/api.md")
    assert [name for name in mhc_np.__all__ if not re.search(f"`{name}[`(]", page)] == []


@pytest.mark.slow
def test_the_table_of_iterations_is_current():
    table = runpy.run_path(str(ROOT / "docs/tables.py"))["table"]("iterations")
    assert table in text_of(ROOT / "docs/mathematics.md")
