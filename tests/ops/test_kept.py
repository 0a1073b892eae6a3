"""A pullback gives the gradients of the values that its forward pass read, or raises."""

import numpy as np
import pytest

import mhc_np
from support.compare import assert_same_bits
from support.table import tanh_vjp


def layers(width, count=3):
    return [mhc_np.init_params(4, width, layer_index=k, rng=k) for k in range(count)]


@pytest.mark.parametrize("recompute", [None, 2])
def test_a_sublayer_that_reuses_its_buffer(recompute, rng, backend):
    h, buffer = rng.standard_normal((2, 3, 8), np.float32)

    def sublayer(u):
        return np.tanh(u, out=buffer), lambda grad: (grad / np.cosh(u) ** 2, None)

    how = {"recompute": recompute, "backend": backend}
    out, pullback = mhc_np.stack_vjp(h, layers(8), [sublayer] * 3, **how)
    with pytest.raises(RuntimeError, match=r"y of f_vjps\[0\]"):
        pullback(out)


def test_a_sublayers_pullback_that_overwrites_y(rng):
    def sublayer(u):
        y = 2 * u
        return y, lambda grad: (np.multiply(grad, 2, out=y), None)

    out, pullback = mhc_np.layer_vjp(rng.standard_normal((3, 4, 8)), layers(8)[0], sublayer)
    with pytest.raises(RuntimeError, match="has changed"):
        pullback(out)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "scale", "previous_pre"])
def test_each_argument(name, rng):
    x, previous_pre = rng.standard_normal((3, 4, 8), np.float32), np.ones((3, 4), np.float32)
    params = layers(8)
    (out, _), of_stack = mhc_np.stack_streams_vjp(
        x, params, [tanh_vjp] * 3, previous_pre=previous_pre, convention="deepseek_v41"
    )
    _, of_layer = mhc_np.layer_vjp(x, params[1], tanh_vjp)
    ({"x": x, "previous_pre": previous_pre} | params[1]._asdict())[name].flat[-1] += 1
    with pytest.raises(RuntimeError, match=f"{name} has changed"):
        of_stack((out, None))
    if name != "previous_pre":
        with pytest.raises(RuntimeError, match=f"{name} has changed"):
            of_layer(out)


def test_a_head_and_a_static_layer(rng):
    head = mhc_np.HeadParams(rng.standard_normal((4, 32)), np.zeros(4), np.ones(1))
    static = mhc_np.LayerParams(None, rng.standard_normal(24), None)
    for array in (head.weight, static.bias):
        out, pullback = mhc_np.stack_vjp(
            np.ones((3, 8)), [static], [tanh_vjp], head=head, convention="deepseek_v4"
        )
        array *= 2
        with pytest.raises(RuntimeError, match="has changed"):
            pullback(out)


@pytest.mark.parametrize(
    "part", [np.s_[0, 0], np.s_[1, 57], np.s_[-1, -1], np.s_[:, :, 2], np.s_[..., 64:96]], ids=str
)
def test_a_sample_sees_any_token_stream_or_block_of_channels(part, rng):
    x = rng.standard_normal((2, 100, 4, 128), np.float32)
    out, pullback = mhc_np.layer_vjp(x, layers(128)[0], tanh_vjp, backend="numpy")
    x[part] = 0
    with pytest.raises(RuntimeError, match="has changed"):
        pullback(out)


def test_h_and_the_result_may_change_and_nan_is_no_change(rng, backend):
    h = rng.standard_normal((3, 8), np.float32)
    h[0] = np.nan
    out, pullback = mhc_np.stack_vjp(h, layers(8), [tanh_vjp] * 3, backend=backend)
    before = pullback(np.ones_like(h))
    h[:] = out[:] = 0
    assert_same_bits(pullback(np.ones_like(h))[:2], before[:2])


@pytest.mark.peers
@pytest.mark.parametrize("columns", [np.s_[:8], np.s_[::2]], ids=str)
def test_autograd_learns_that_out_has_changed(columns):
    import torch

    y, h_post, h_res = torch.ones(3, 8), torch.ones(4), torch.eye(4)
    for write in (
        lambda x: mhc_np.layer_post(x, y, h_post, h_res, out=x),
        lambda x: mhc_np.layer_post_pre(x, y, h_post, h_res, layers(8)[0], out=x),
    ):
        for x in (torch.ones(3, 4, 8), torch.ones(3, 4, 16)[..., columns]):
            loss = (torch.ones(8, requires_grad=True) * x).sum()
            write(x)
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
        with torch.inference_mode():
            write(x := torch.ones(3, 4, 8))
        assert (x == 2).all()
