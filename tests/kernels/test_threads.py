"""A real Ctrl-C, and a fork, in the middle of a kernel or of its compilation."""

import os
import textwrap

import pytest

import mhc_np
from support.processes import python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

PRELUDE = """
import os, signal, sys, threading, time, numpy as np, mhc_np

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
signal.alarm(100)
sys.unraisablehook = lambda event: (print(event.exc_value, file=sys.stderr), os._exit(1))
mhc_np.set_num_threads(2)
rng = np.random.default_rng(0)

def wait_until_in(function):
    '''Until some other thread has a function of this name on its stack.'''
    while True:
        for frame in sys._current_frames().values():
            while frame:
                if frame.f_code.co_name == function:
                    return
                frame = frame.f_back
        time.sleep(0.001)

def interrupt(call, function, delay=0.0):
    def press():
        wait_until_in(function)
        time.sleep(delay)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    try:
        call()
    except KeyboardInterrupt:
        return
    raise AssertionError("the call was not interrupted")

def works():
    z = rng.standard_normal((9000, 4, 4))
    got, want = (mhc_np.sinkhorn(z, backend=name) for name in ("numba", "numpy"))
    return np.allclose(got, want, rtol=0, atol=1e-13)

def works_in_a_child():
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(0 if works() else 1)
    return os.wait()[1] == 0
"""


def run(code, **env):
    """The process must also exit, which a kernel that is still running would prevent."""
    assert python(PRELUDE + textwrap.dedent(code) + "print(works())", **env) == "True"


def test_ctrl_c_ends_a_sinkhorn_of_any_length():
    run("""
        assert works()
        mhc_np.sinkhorn(np.ones((9, 9)), backend="numba")
        for backend, function, tokens, n, iterations in [
            ("numpy", "normalise", 1, 4, 10**15),
            ("numba", "task", 1, 4, 10**15),
            ("numba", "task", 100, 4, 10**15),
            ("numba", "task", 100, 9, 10**15),
            ("numba", "drain", 100_000, 9, 1000),
        ]:
            z = np.zeros((tokens, n, n))
            interrupt(lambda: mhc_np.sinkhorn(z, iterations, backend=backend), function, 0.02)
    """)


@pytest.mark.slow
def test_ctrl_c_ends_a_long_backward_pass():
    run("""
        mhc_np.sinkhorn_backward(None, np.zeros((9, 9)), backend="numba")
        z = rng.standard_normal((1000, 1000))
        interrupt(lambda: mhc_np.sinkhorn_backward(z, z, 30_000, backend="numba"), "task", 0.1)
    """)


def test_more_iterations_than_a_kernel_can_count_are_refused():
    with pytest.raises(ValueError, match=f"iterations: expected at most .* got {2**62}"):
        mhc_np.sinkhorn([[0]], 2**62, backend="numba")


# Numba's first filling of its tables, a late pass, and a callback from LLVM that drops exceptions.
STAGES = ["load_additional_registries", "lower_normal_function", "_raw_object_cache_notify"]


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_ctrl_c_during_the_first_compilation(stage, tmp_path):
    code = f"""
        import mhc_np.kernels.cpu.backend

        def press(frame, event, arg):
            if frame.f_code.co_name == {stage!r} and not pressed:
                pressed.append(True)
                os.kill(os.getpid(), signal.SIGINT)

        pressed = []
        threading.setprofile(press)
        sys.setprofile(press)
        try:
            works()
        except KeyboardInterrupt:
            pass
        else:
            raise AssertionError("the call was not interrupted")
    """
    run(code, NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
def test_a_fork_while_another_thread_compiles(tmp_path):
    code = """
        threading.Thread(target=works).start()
        wait_until_in("_compile")
        assert works_in_a_child()
    """
    run(code, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_fork_while_another_thread_runs_a_kernel():
    run("""
        assert works()
        z, done = rng.standard_normal((50_000, 4, 4)), threading.Event()

        def keep_busy():
            while not done.is_set():
                mhc_np.sinkhorn(z, 200, backend="numba")

        threading.Thread(target=keep_busy).start()
        wait_until_in("drain")
        worked = works_in_a_child()
        done.set()
        assert worked
    """)
