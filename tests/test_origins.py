"""A loaded checkpoint's parameters never run, in silence, as something that they are not."""

import copy
import gc
import pickle
from pathlib import Path

import numpy as np
import pytest

import mhc_np
from mhc_np import origins
from support.table import tanh_vjp
from support.traced_model import CHECKPOINT, save_checkpoint

DEPTH, WIDTH = len(CHECKPOINT.layers), CHECKPOINT.layers[0].weight.shape[1] // 4
X = np.random.default_rng(0).standard_normal((2, 4, WIDTH))
H, POST = X[:, 0], (X, X[:, 0], np.ones(4), np.eye(4))
FS, VJPS = [np.tanh] * DEPTH, [tanh_vjp] * DEPTH
UNNAMED = r"deepseek_v4.*checkpoint\.convention"

CALLS = {
    "compute_logits": lambda m: (X, m.layers[0]),
    "compute_logits_backward": lambda m: (None, X, m.layers[0]),
    "layer_pre": lambda m: (X, m.layers[0]),
    "layer_pre_backward": lambda m: (None, X, m.layers[0]),
    "layer_post_pre": lambda m: (*POST, m.layers[0]),
    "layer_post_pre_backward": lambda m: (None, *POST, m.layers[0]),
    "layer": lambda m: (X, m.layers[0], np.tanh),
    "layer_vjp": lambda m: (X, m.layers[0], tanh_vjp),
    "stack": lambda m: (H, [CHECKPOINT.layers[0], *m.layers[1:]], FS),
    "stack_vjp": lambda m: (H, m.layers, VJPS),
    "stack_streams": lambda m: (X, m.layers, FS),
    "stack_streams_vjp": lambda m: (X, m.layers, VJPS),
}


@pytest.fixture
def load(tmp_path):
    return lambda **config: mhc_np.load_checkpoint(save_checkpoint(tmp_path, CHECKPOINT, **config))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_must_name_a_convention_and_may_name_any(name, load):
    function, args = getattr(mhc_np, name), CALLS[name](load())
    with pytest.raises(ValueError, match=UNNAMED):
        function(*args)
    function(*args, convention="plain")


def test_a_head_and_a_trace(load):
    model = load()
    with pytest.raises(ValueError, match=UNNAMED):
        mhc_np.collapse(X, model.head)
    with pytest.raises(ValueError, match=UNNAMED):
        mhc_np.diagnostics.trace(H, model.layers, FS)


@pytest.mark.parametrize(
    "pass_on",
    [
        tuple,
        list,
        copy.deepcopy,
        lambda params: pickle.loads(pickle.dumps(params)),
        lambda params: params._replace(weight=2 * params.weight),
    ],
)
def test_the_origin_follows_the_parameters(pass_on, load):
    with pytest.raises(ValueError, match=UNNAMED):
        mhc_np.layer_pre(X, pass_on(load().layers[0]))


def test_a_stored_pickle_keeps_its_origin():
    params = pickle.loads((Path(__file__).parent / "data" / "objects-v2.pickle").read_bytes())
    assert origins.origin_of(params) == (mhc_np.CONVENTIONS["megatron_dev"], True, False)
    assert params.bias.tolist() == [0, 1, 2]


def test_a_plain_checkpoint_needs_no_name(tmp_path):
    model = mhc_np.load_checkpoint(save_checkpoint(tmp_path, CHECKPOINT), convention="plain")
    assert (mhc_np.stack(H, model.layers, FS) == mhc_np.stack(H, CHECKPOINT.layers, FS)).all()


def test_the_origin_dies_with_its_arrays(load):
    gc.collect()
    before = len(origins._origins)
    load()
    gc.collect()
    assert len(origins._origins) == before


def test_no_stack_runs_across_a_change_of_the_streams(load):
    layers, head, convention = load(engram_layer_ids=[1])
    how = {"convention": convention}
    for name in ("stack", "stack_vjp", "stack_streams", "stack_streams_vjp"):
        first, ends = (X, {}) if "streams" in name else (H, {"head": head})
        with pytest.raises(ValueError, match=r"before layers\[2\]"):
            getattr(mhc_np, name)(first, layers, VJPS if "vjp" in name else FS, **ends, **how)
    x, _ = mhc_np.stack_streams(X, layers[:2], FS[:2], **how)
    x, _ = mhc_np.stack_streams(x, layers[2:], FS[2:], **how)
    assert np.allclose(x, mhc_np.stack_streams(X, CHECKPOINT.layers, FS, **how)[0])


@pytest.mark.parametrize(
    "config", [{"engram_layer_ids": [0]}, {"block_post_layernorm_idx": [DEPTH // 2 - 1]}], ids=str
)
def test_a_change_at_either_end_stops_only_the_whole_stack(config, load):
    layers, head, convention = load(**config)
    with pytest.raises(ValueError, match="changes the streams"):
        mhc_np.stack(H, layers, FS, head=head, convention=convention)
    mhc_np.stack_streams(X, layers, FS, convention=convention)
