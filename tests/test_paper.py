"""The file that people take away, against the package."""

import ast
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mhc_np
from support.compare import assert_close
from support.table import Inputs, layer_backward

SOURCE = Path(mhc_np.__file__).with_name("paper.py")


@pytest.fixture
def paper(tmp_path):
    return SimpleNamespace(**runpy.run_path(shutil.copy(SOURCE, tmp_path)))


@pytest.mark.parametrize("n", [1, 2, 4])
@pytest.mark.parametrize("name", ["plain", "paper", "deepseek_v4"])
def test_it_matches_the_package(paper, name, n):
    c, inputs = getattr(paper, name.upper()), Inputs(n=n)
    z, grad = inputs.logits(n, n), inputs.coefficients(n, n)
    assert_close(paper.sinkhorn(z, c), mhc_np.sinkhorn(z, convention=name), 1e-13)
    want = mhc_np.sinkhorn_backward(grad, z, convention=name)
    assert_close(paper.sinkhorn_backward(grad, z, c), want, 1e-13, floor=1)

    x, params, grad = 1e-3 * inputs.x(), inputs.params(), inputs.x()  # so that norm_eps matters
    want = mhc_np.layer(x, params, np.tanh, convention=name)
    assert_close(paper.layer(x, params, np.tanh, c), want, 1e-13)
    got = paper.layer_backward(grad, x, params, np.tanh, lambda g, u: g / np.cosh(u) ** 2, c)
    assert_close(got, layer_backward(grad, x, params, convention=name), 1e-12)


def test_its_head_matches(paper):
    inputs = Inputs()
    x, head, grad = inputs.x(), inputs.head(), inputs.y()
    assert_close(paper.head(x, head), mhc_np.collapse(x, head, convention="deepseek_v4"), 1e-13)
    want = mhc_np.collapse_backward(grad, x, head, convention="deepseek_v4")
    assert_close(paper.head_backward(grad, x, head), want, 1e-12)


def test_it_is_short_and_needs_numpy_alone():
    text = SOURCE.read_text("utf-8")
    nodes = [n for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Import | ast.ImportFrom)]
    imported = {getattr(node, "module", node.names[0].name) for node in nodes}
    assert imported == {"numpy", "typing", "collections.abc"}
    assert len(text.splitlines()) <= 200
