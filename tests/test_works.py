"""The table of works behind asv and side_by_side.py leaves out no public function."""

import inspect
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import mhc_np
from mhc_np import relatives

sys.path.insert(0, str(Path(__file__).parents[1] / "asv_benchmarks"))
from benchmarks.works import BOTH, DTYPES, FORWARD, WORKS
from comparison import report

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
NO_ARITHMETIC = {"init_params", "load_checkpoint"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_small", [False, True])
def test_every_public_function_is_timed(dtype, is_small):
    public = {
        name.removesuffix("_backward").removesuffix("_vjp")
        for module in (mhc_np, relatives)
        for name in module.__all__
        if inspect.isfunction(getattr(module, name)) and not name.startswith(("get_", "set_"))
    }
    timed = {
        work.function
        for work in WORKS.values()
        if (work.dtype, work.is_small, work.passes) == (dtype, is_small, (FORWARD, BOTH))
    }
    assert timed == public - NO_ARITHMETIC


def test_the_page_gets_a_line_for_each_row_with_its_losses():
    page = PAGE.read_text("utf-8")
    lost = SimpleNamespace(seconds=0.0123, lead=0.5, is_missed=True)
    results = {work: dict.fromkeys(work.passes, lost) for work in WORKS.values()}
    new = report.with_table(page, results)
    assert new.count("**0.50**") == sum(len(work.passes) for work in WORKS.values())
    assert report.with_table(new, {}) == report.with_table(page, {})


SMALL = [name for name, work in WORKS.items() if work.is_small and work.dtype == "float32"]


@pytest.mark.peers
@pytest.mark.parametrize("name", SMALL)
def test_the_formulas_agree_with_the_reference(name):
    from comparison import peers, racing

    work = WORKS[name]
    if work.function == "project_birkhoff":
        pytest.skip("its rival is the reference itself")
    arguments = work.arguments()
    upstream, ours = work.calls(arguments, backend="numpy")
    for sized in (work, replace(work, is_small=False)):  # which have different forms
        ways = peers.ways(peers.TORCH, sized, upstream, arguments)
        racing.check(work, ours[BOTH], {name: way[BOTH] for name, way in ways.items()})
    with pytest.raises(racing.Disagreement):
        racing.check(work, ours[FORWARD], {"the upstream gradient": lambda: upstream})
