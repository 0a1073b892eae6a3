"""The kernels among threads, forks, signals and broken installations."""

import gc
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numba import TypingError

import mhc_np
from mhc_np.kernels.cpu.runtime.compiler import Kernel
from mhc_np.kernels.runtime.threads import free_threads, run_in_chunks
from support.compare import assert_same_bits
from support.processes import python
from support.table import Inputs, layer_backward

AGGREGATE = """
import numpy as np, mhc_np
assert mhc_np.aggregate(np.ones((2, 3)), [1, 2], backend="numba").tolist() == [3, 3, 3]
from mhc_np.kernels.cpu.mixing import _aggregate
print("cached" if _aggregate._dispatcher.stats.cache_hits else "compiled")
"""


def test_import_and_small_calls_load_numpy_alone_and_large_calls_load_numba():
    python("""
        import sys, numpy as np
        before = set(sys.modules)
        import mhc_np
        mhc_np.sinkhorn(np.ones((4, 4)))
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        assert loaded - sys.stdlib_module_names <= {"mhc_np", "numpy"}, loaded
        mhc_np.sinkhorn(np.ones((65536, 4, 4)))
        assert "numba" in sys.modules
    """)


def test_without_numba_auto_works_and_the_named_backend_raises():
    message = python("""
        import sys, numpy as np
        sys.modules["numba"] = None
        import mhc_np
        assert mhc_np.aggregate(np.ones((512, 4, 4096)), np.ones(4)).max() == 4
        try:
            mhc_np.sinkhorn([[0]], backend="numba")
        except ImportError as error:
            print(error)
    """)
    assert "needs Numba" in message


def test_eight_python_threads_get_the_results_of_one(restore_threads):
    mhc_np.set_num_threads(3)
    inputs = Inputs((200,), 4, 4096, np.float32)
    args = inputs.x(), inputs.x(), inputs.params()
    want = layer_backward(*args, backend="numba")
    with ThreadPoolExecutor(8) as pool:
        for got in pool.map(lambda _: layer_backward(*args, backend="numba"), range(16)):
            assert_same_bits(got, want)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")
def test_a_forked_child_runs_kernels_on_threads_of_its_own():
    python("""
        import os, threading, numpy as np, mhc_np
        mhc_np.set_num_threads(2)
        z = np.random.default_rng(0).standard_normal((50000, 4, 4))
        want = mhc_np.sinkhorn(z, backend="numba")
        if os.fork() == 0:
            same = np.array_equal(mhc_np.sinkhorn(z, backend="numba"), want)
            kinds = [type(thread) for thread in threading.enumerate()]
            os._exit(0 if same and kinds.count(threading.Thread) == 1 else 1)
        assert os.wait()[1] == 0
    """)


def test_kernels_run_while_python_exits():
    assert "done" in python("""
        import atexit, numpy as np, mhc_np
        z = np.zeros((50000, 4, 4))
        mhc_np.sinkhorn(z)
        atexit.register(lambda: mhc_np.sinkhorn(z).all() and print("done"))
    """)


@pytest.mark.parametrize("in_caller", [True, False])
def test_an_exception_in_a_chunk_reaches_the_caller_and_stops_the_rest(in_caller, restore_threads):
    mhc_np.set_num_threads(2)
    caller, done = threading.current_thread(), []

    def work(start, stop):
        if (threading.current_thread() is caller) == in_caller:
            raise KeyboardInterrupt
        time.sleep(0.001)
        done.append(start)

    with pytest.raises(KeyboardInterrupt):
        run_in_chunks(work, 1000, 1)
    assert len(done) < 900


def test_an_error_in_another_thread_reaches_the_caller(restore_threads):
    mhc_np.set_num_threads(4)
    raised = threading.Event()

    def work(start, stop):
        if threading.current_thread() is threading.main_thread():
            assert raised.wait(30)
        else:
            raised.set()
            raise MemoryError(start)

    with pytest.raises(MemoryError):
        run_in_chunks(work, 8, 1)


def test_work_within_a_chunk_is_not_shared_out_again(restore_threads):
    mhc_np.set_num_threads(4)
    inside = []
    run_in_chunks(lambda start, stop: inside.append(free_threads()), 8, 1)
    assert (inside, free_threads()) == ([1] * 8, 4)


def test_the_thread_count_follows_the_environment():
    assert python("import mhc_np; print(mhc_np.get_num_threads())", NUMBA_NUM_THREADS="7") == "7"


@pytest.mark.slow
def test_the_cache_is_used_and_survives_damage_and_races(tmp_path):
    cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    with ThreadPoolExecutor(2) as pool:
        assert "compiled" in list(pool.map(lambda _: python(AGGREGATE, **cache), range(2)))
    assert python(AGGREGATE, **cache) == "cached"
    (file,) = (path for path in tmp_path.rglob("*") if path.is_file())
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    assert python(AGGREGATE, **cache) == "compiled"
    assert python(AGGREGATE, **cache, NUMBA_BOUNDSCHECK="1") == "compiled"


@pytest.mark.slow
def test_an_edit_to_any_kernel_file_outdates_the_cache_and_no_cache_is_needed(tmp_path):
    package, cache = tmp_path / "mhc_np", {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    shutil.copytree(Path(mhc_np.__file__).parent, package, ignore=lambda *_: ["__pycache__"])
    kernels = package / "kernels" / "cpu"
    (kernels / "__pycache__").touch()  # a file in place of a folder stops even root
    python(AGGREGATE, cwd=tmp_path, **cache)
    for name in ("kernels/tile/arithmetic.py", "arrays.py"):
        with (package / name).open("a") as source:
            source.write("# edited\n")
        assert python(AGGREGATE, cwd=tmp_path, **cache) == "compiled"

    blocked = str(kernels / "__pycache__")
    nowhere = {"NUMBA_CACHE_DIR": blocked, "XDG_CACHE_HOME": blocked, "HOME": blocked}
    assert python(AGGREGATE, cwd=tmp_path, **nowhere) == "compiled"


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was_even_if_it_fails(is_enabled):
    (gc.enable if is_enabled else gc.disable)()
    try:
        with pytest.raises(TypingError):
            Kernel(lambda k: k.missing)(1)
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_a_terminal_alone_is_told_of_compiling_and_only_once(tmp_path):
    def told(is_terminal, dtypes):
        code = f"""
            import io, sys, numpy as np
            from mhc_np.kernels.cpu.runtime.compiler import Kernel
            from mhc_np.layout import part_of
            sys.stderr = io.StringIO()
            sys.stderr.isatty = lambda: {is_terminal}
            for dtype in {dtypes}:
                Kernel(part_of)(np.dtype(dtype).type(5), 4)
            print(sys.stderr.getvalue())
        """
        return python(code, NUMBA_CACHE_DIR=str(tmp_path)).splitlines()

    assert told(False, ["i1"]) == []
    assert told(True, ["i1"]) == []  # from the cache
    (line,) = told(True, ["i2", "i4"])
    assert "compiling" in line
    assert "once" in line
