"""Every operation inside other programs: on their threads, in their workers, without Numba."""

import inspect
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np import verify
from support import models
from support.compare import assert_close, assert_same_bits, random_like
from support.processes import python
from support.table import CONVENTIONS, OPS, Inputs, layer_backward

TESTS = Path(__file__).parents[1]


@pytest.fixture
def shared_pool(small_chunks):
    """All callers compete for the same threads."""
    mhc_np.set_num_threads(3)


@pytest.mark.usefixtures("shared_pool")
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_eight_threads_each_get_their_own_results(op, rng):
    forward, backward = op.bind(backend="numba", convention="deepseek_v4")
    calls = [op.arguments(Inputs((20,), 4, 70, np.float32, rng=rng)) for _ in range(8)]
    grad, together = random_like(forward(*calls[0]), rng), threading.Barrier(8)

    def run(args):
        return forward(*args), backward(grad, *args)

    def run_together(args):
        together.wait(timeout=60)
        return run(args)

    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(run_together, calls))
    want = [run(args) for args in calls]
    if "backend" in op.options:
        assert_same_bits(got, want)
    else:  # BLAS promises agreement to rounding only
        assert_close(got, want, 1e-6)


def test_public_functions_conventions_and_checkpoints_survive_pickling():
    members = inspect.getmembers(mhc_np, inspect.isfunction)
    members += inspect.getmembers(verify, inspect.isfunction)
    for name, function in members:
        assert pickle.loads(pickle.dumps(function)) is function, name
    assert pickle.loads(pickle.dumps(CONVENTIONS)) == CONVENTIONS

    checkpoint = mhc_np.load_checkpoint(models.tensors(), convention="deepseek_v4")
    copy = pickle.loads(pickle.dumps(checkpoint))
    assert_same_bits((copy.layers, copy.head), (checkpoint.layers, checkpoint.head))
    assert copy.convention == checkpoint.convention


@pytest.mark.slow
def test_spawned_workers_take_functions_parameters_and_conventions():
    inputs = Inputs(dtype=np.float32)
    x, params = inputs.x(), inputs.params()
    options = {"convention": CONVENTIONS["shift_add"], "backend": "numba"}
    layers, fs = [params, inputs.static_params()], [np.tanh, np.sin]
    calls = [
        partial(mhc_np.layer_pre, x, params, **options),
        partial(layer_backward, inputs.x(), x, params, **options),
        partial(mhc_np.stack, inputs.y(), layers, fs, head=inputs.head(), convention="deepseek_v4"),
    ]
    one_short = partial(mhc_np.sinkhorn, iterations=19)
    check = partial(verify.check, "sinkhorn", one_short, convention="plain", cases=["wide_logits"])
    want = [call() for call in calls]

    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(call) for call in [*calls, check]]
        *got, report = (future.result(timeout=300) for future in futures)
    assert_same_bits(got, want)
    assert (type(got[0][1]), type(got[1][1])) == (mhc_np.Mappings, mhc_np.LayerParams)
    assert [fault.name for fault in report.faults] == ["iterations"]


@pytest.mark.peers
def test_loading_and_running_the_kernels_leaves_torchs_threads_alone():
    """In a fresh process, because it is the start of Numba's own threads that would reset them."""
    counts = python("""
        import torch
        torch.set_num_threads(3)
        import mhc_np
        mhc_np.set_num_threads(5)
        logits = torch.zeros(50000, 4, 4)
        assert (mhc_np.sinkhorn(logits, backend="numba") == logits.softmax(-1).numpy()).all()
        print(torch.get_num_threads(), mhc_np.get_num_threads())
    """)
    assert counts == "3 5"


# The ways in which Numba fails: absent, without its library, and built for another NumPy.
@pytest.mark.parametrize("error", ["ImportError", "OSError", "SystemError"])
def test_every_operation_works_where_numba_fails_to_import(error, tmp_path):
    (tmp_path / "numba.py").write_text(f"raise {error}('broken on purpose')")
    message = python(f"""
        import sys, warnings
        sys.path[:0] = {str(tmp_path)!r}, {str(TESTS)!r}
        caught = []
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *rest: caught.append(str(message))
        import mhc_np
        from mhc_np.ops import backends
        from support.compare import assert_same_bits
        from support.table import OPS, Inputs

        def run(op, backend):
            (forward, backward), args = op.bind(backend=backend), op.arguments(Inputs())
            out = forward(*args)
            return out, backward(out, *args)

        backends.MANY_VALUES = backends.MANY_STEPS = 0
        for op in OPS:
            assert_same_bits(run(op, "auto"), run(op, "numpy"))
        (warning,) = caught
        assert "'auto' runs the NumPy reference" in warning and "broken on purpose" in warning
        try:
            mhc_np.sinkhorn([[0]], backend="numba")
        except ImportError as error:
            print(error)
    """)
    assert "needs Numba, which failed to import (broken on purpose)" in message
