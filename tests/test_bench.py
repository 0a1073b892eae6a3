"""`mhc_np.bench`. The clock is given a made-up time, so no test depends on the machine's speed."""

import json
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np import bench, verify
from mhc_np.bench import clock, comparison, devices
from mhc_np.bench.adapter import Adapter, Sizes
from mhc_np.bench.own import own_adapters
from mhc_np.verify.spec.operations import OPERATIONS

ROOT = Path(__file__).parents[1]
SMALL = {"convention": "plain", "widths": [8], "level": "quick"}


class Time:
    """Stands for the module `time`. A millisecond passes at each reading, and more when told."""

    now = 0.0
    step = 1e-3

    def perf_counter(self):
        self.now += self.step
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def process_time(self):
        return 0


@pytest.fixture(autouse=True)
def time(monkeypatch):
    monkeypatch.setattr(clock, "time", Time())
    return clock.time


@pytest.fixture
def without_ours(monkeypatch):
    """So that no kernel is compiled."""
    monkeypatch.setattr(comparison, "own_adapters", lambda like: [])


def post(x, y, h_post, h_res):
    return h_res @ x + h_post[:, :, None] * y[:, None]


def wide_post(*arrays):
    return post(*(array.astype(np.float64) for array in arrays)).astype(np.float32)


def wrong_from_4_tokens(x, y, h_post, h_res):
    return post(x, y, h_post, h_res if len(x) < 4 else h_res.mT)


def test_the_clock_warms_up_takes_turns_and_waits_for_the_device(time):
    time.step, log, queued = 0, [], []

    def compiling():
        time.sleep(0.001 if "compiling" in log else 60)
        log.append("compiling")

    def queueing():
        log.append("queueing")
        queued.append(0.004)

    def wait():
        time.sleep(sum(queued))
        queued.clear()

    samples = clock.time_in_turn({"a": compiling, "b": clock.Task(queueing, wait)}, rounds=3)
    assert samples == {"a": pytest.approx([0.001] * 3), "b": pytest.approx([0.004] * 3)}
    turns = [name for name, before in zip(log, ["", *log], strict=False) if name != before]
    assert turns == ["compiling", "queueing"] * 4


def test_the_statistics():
    assert clock.spread([10, 9, 100, 11, 8]) == pytest.approx(0.2)
    assert clock.median_ratio([2, 20, 5], [1, 10, 1]) == 2


def test_a_port_gets_its_time_or_else_its_fault(time, without_ours):
    def slow(*arrays):
        time.sleep(0.5)
        return post(*arrays)

    ports = {"slow": slow, "same": post, "wide": wide_post, "wrong": wrong_from_4_tokens}
    timings = bench.compare("layer_post", ports, tokens=iter([1, 8]), **SMALL)
    rows = {(row.port, row.tokens): row for row in timings.rows}
    assert list(rows) == [(port, tokens) for tokens in (1, 8) for port in ports]
    assert {(row.streams, row.width, row.device) for row in timings.rows} == {(4, 8, "cpu")}
    assert rows["slow", 8].seconds == pytest.approx(0.5, rel=0.01)
    assert rows["slow", 8].spread == pytest.approx(0, abs=1e-6)
    assert rows["slow", 8].share_of_copy == pytest.approx(rows["same", 8].seconds / 0.5, rel=0.01)

    assert rows["wrong", 1].seconds > 0
    wrong = rows["wrong", 8]
    assert (wrong.seconds, wrong.spread, wrong.share_of_copy) == (None, None, None)
    assert [fault.name for fault in wrong.faults] == ["transposed"]
    assert "transposed" in str(timings)
    assert rows["slow", 1].same_bits == ("same", "wrong")
    assert rows["slow", 8].same_bits == ("same",)
    assert rows["wide", 8].same_bits == ()


def test_a_fault_that_ordinary_values_hide_is_found(without_ours):
    def no_shift(z):
        p = np.exp(z)
        for _ in range(20):
            p /= p.sum(-1, keepdims=True)
            p /= p.sum(-2, keepdims=True)
        return p

    (row,) = bench.compare("sinkhorn", no_shift, tokens=[16], **SMALL).rows
    assert (row.port, row.width, row.seconds) == ("no_shift", None, None)


def test_ctrl_c_in_a_check_stops_the_comparison(without_ours):
    def interrupted(*arrays):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bench.compare("layer_post", interrupted, **SMALL)


def test_weights_rotate_in_decoding_and_no_input_is_converted_on_the_clock():
    calls = []
    adapter = Adapter("projection", lambda *arrays: calls.append(arrays), SMALL)
    for tokens, copies in ((1, 128), (1024, 1)):
        calls.clear()
        task = adapter.task(Sizes(tokens, 4, 8))
        made = {id(array) for arrays in calls for array in arrays}
        calls[:] = calls[-copies:]
        for _ in range(copies):
            task.call()
        assert {id(array) for arrays in calls for array in arrays} == made
        assert len({weight.ctypes.data for _, weight in calls[copies:]}) == copies
        assert len({x.ctypes.data for x, _ in calls}) == 1


def test_the_fewest_bytes_and_the_copy_that_moves_them(monkeypatch):
    adapter = Adapter("layer_pre", post, {"convention": "plain", "dtype": "bfloat16"})
    traffic = adapter.traffic(Sizes(2, 4, 64))
    assert traffic == (4 * (24 * 256 + 24 + 3), 2 * (2 * (256 + 64) + 4 * (4 + 16)))
    task, moved = devices.copying, []
    monkeypatch.setattr(np, "copyto", lambda target, source: moved.append(2 * source.nbytes))
    call = task(traffic).call
    moved.clear()
    call()
    assert moved == list(traffic)


def test_streams_that_are_mixed_in_place_stay_finite():
    seen = []

    def in_place(x, *others):
        x[...] = post(x, *others)
        seen.append(x)
        return x

    task = Adapter("layer_post", in_place, SMALL | {"contract": "in_place"}).task(Sizes(4, 4, 8))
    for _ in range(1000):
        task.call()
    assert np.isfinite(seen[-1]).all()


def test_json_keeps_its_form_and_names_stay_text(tmp_path, without_ours):
    ports = {"_$\\x$\x1b[2J": post, "wrong": wrong_from_4_tokens}
    timings = bench.compare("layer_post", ports, tokens=[1, 8], **SMALL)
    assert "\x1b" not in str(timings)
    got = json.loads(timings.to_json())
    stored = json.loads((ROOT / "tests/data/timings-v1.json").read_text("utf-8"))
    assert (got["format"], got["version"]) == (stored["format"], stored["version"])
    assert got.keys() == stored.keys()
    assert got["rows"][0].keys() == stored["rows"][0].keys()
    assert [row["seconds"] for row in got["rows"]] == [row.seconds for row in timings.rows]
    timings.plot(tmp_path / "times.svg")
    assert "_$\\x$" in (tmp_path / "times.svg").read_text("utf-8")


def test_an_op_without_a_convention_or_streams_reports_none(without_ours):
    def simplex(z):
        return mhc_np.project_simplex(z, backend="numpy")

    timings = bench.compare("project_simplex", simplex, tokens=[2], level="quick")
    assert [(row.streams, row.width, row.seconds > 0) for row in timings.rows] == [(None, 16, True)]
    assert json.loads(timings.to_json())["convention"] is None
    assert "plain" not in str(timings)


def test_a_plot_with_no_time_in_it(tmp_path, without_ours):
    timings = bench.compare("layer_post", wrong_from_4_tokens, tokens=[8], **SMALL)
    timings.plot(tmp_path / "times.png")
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("ports", "keywords", "name"),
    [
        ([post], {}, "ports"),
        ({}, {}, "ports"),
        ({"mhc_np": post}, {}, "ports"),
        (post, {"tokens": [0, 1]}, "tokens"),
        (post, {"tokens": [1.5]}, "tokens"),
        (post, {"streams": []}, "streams"),
        (post, {"cases": ["mild"]}, "cases"),
        (post, {"level": "fast"}, "level"),
        (post, {"backward": True}, "backward"),
        (post, {"framework": {"psot": "torch"}}, "framework"),
        (post, {"conventoin": "plain"}, "conventoin"),
    ],
)
def test_bad_arguments_are_named(ports, keywords, name):
    with pytest.raises((TypeError, ValueError), match=name):
        bench.compare("layer_post", ports, **SMALL | keywords)


WITHOUT_KERNEL = "projection", "pre_from_projection", "post_aggregate"


@pytest.mark.parametrize("convention", ["deepseek_v4", "deepseek_v41"])
@pytest.mark.parametrize("op", OPERATIONS.values(), ids=OPERATIONS)
def test_our_own_ports_are_right(op, convention, monkeypatch):
    monkeypatch.setattr("mhc_np.bench.own.BACKEND", "numpy")
    like = Adapter(op.name, post, {"convention": convention if op.needs_convention else None})
    adapters = own_adapters(like)
    lacks = op.base in WITHOUT_KERNEL or (op.base, convention) == ("layer", "deepseek_v41")
    assert len(adapters) == (not lacks)
    for adapter in adapters:
        assert adapter.error(Sizes(3, 4, 8)) <= 1


def test_our_own_kernels_are_one_more_row():
    rows = bench.compare("layer_post", post, tokens=[2], **SMALL).rows
    assert [(row.port, row.seconds > 0) for row in rows] == [("post", True), ("mhc_np", True)]
    fused = SMALL | {"options": {"y_bias": True}, "tokens": [2]}
    timings = bench.compare("layer_post", lambda x, y, a, b, bias: post(x, y + bias, a, b), **fused)
    assert (len(timings.rows), len(timings.notes)) == (1, 1)


Right = bench.suite("layer_post", post, convention="plain", tokens=[1, 8], widths=[8])
Wrong = bench.suite("layer_post", wrong_from_4_tokens, convention="plain", widths=[8, 16])


def test_a_suite_times_a_port_only_where_it_is_right():
    assert (Right.__name__, Wrong.__name__) == ("Right", "Wrong")
    assert (Right.param_names, Right.params) == (["tokens", "width"], [[1, 8], [8]])
    suite = Wrong()
    suite.setup(1, 16)
    suite.time_call(1, 16)
    assert 0 < suite.track_error(1, 16) < 1
    suite.setup(4, 16)
    assert suite.track_error(4, 16) > 1
    with pytest.raises(AssertionError, match="transposed"):
        suite.time_call(4, 16)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_example_project_builds_and_runs(tmp_path, monkeypatch):
    config = pytest.importorskip("asv.config").Config

    project = ROOT / "docs/examples/asv_project"
    (command,) = config.load(str(project / "asv.conf.json")).build_command
    words = [word.format(build_dir=project, build_cache_dir=tmp_path) for word in command.split()]
    subprocess.run(words, check=True)
    monkeypatch.setenv("ASV_ENV_DIR", str(tmp_path))
    module = runpy.run_path(str(project / "benchmarks/kernel.py"))
    assert verify.check("layer_post", module["layer_post"], contract="contiguous", **SMALL)
    suite = module["LayerPost"]()
    suite.setup(8, 4096)
    suite.time_call(8, 4096)
    assert suite.track_error(8, 4096) < 1


def aggregate(x, h_pre):
    return (h_pre[..., None] * x).sum(1)


@pytest.mark.peers
@pytest.mark.parametrize("backward", [False, True])
def test_frameworks_side_by_side(backward):
    names = {name: name for name in ("torch", "jax", "mlx")}
    ports, how = dict.fromkeys(names, aggregate), {"framework": names, "backward": backward}
    rows = bench.compare("aggregate", ports, tokens=[2], **how, **SMALL).rows
    assert [(row.port, row.device, row.faults) for row in rows] == [
        (name, "cpu", ()) for name in (*names, "mhc_np")
    ]


@pytest.mark.peers
@pytest.mark.parametrize("framework", ["torch", "jax", "mlx"])
def test_the_timed_call_has_the_gradients(framework):
    adapter = Adapter("aggregate", aggregate, SMALL | {"framework": framework, "backward": True})
    tensor = adapter._port().framework.tensor
    x, h_pre = tensor(np.full((1, 2, 3), 2.0), "float32"), tensor(np.ones((1, 2)), "float32")
    results = devices.with_gradients(aggregate, framework, [x, h_pre])(x, h_pre)
    assert [result.reshape(-1)[0].item() for result in devices.flatten(results)] == [4, 4, 24]
    devices.copying(devices.Traffic(64, 64), lambda array: tensor(array, "float32")).call()


@pytest.mark.peers
def test_results_are_waited_for_whatever_the_inputs_framework(monkeypatch):
    import jax
    import mlx.core as mx

    waited = []
    monkeypatch.setattr(jax, "block_until_ready", waited.append)
    monkeypatch.setattr(mx, "eval", waited.append)
    for convert in (jax.numpy.array, mx.array):
        task = devices.rotating(lambda x, convert=convert: {"u": convert(x)}, [[np.ones(2)]])
        waited.clear()
        task.call()
        assert len(waited) == 1
