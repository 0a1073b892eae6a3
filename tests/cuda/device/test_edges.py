"""The GPU kernels on small arrays: their types, variants, refusals and bad values."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import (
    as_float64,
    assert_close,
    assert_same_bits,
    leaves,
    map_tree,
)
from support.gpu_libraries import to_host
from support.gpu_ops import GPU_OPS, draw, every_dtype, run
from support.table import CONVENTIONS, VARIANTS, Inputs

pytestmark = pytest.mark.gpu

TOLERANCES = {np.float64: 1e-13, np.float32: 5e-6}


def each_op(*names):
    return pytest.mark.parametrize(
        "op", [*map(GPU_OPS.get, names or GPU_OPS)], ids=names or GPU_OPS
    )


def assert_matches_the_reference(op, inputs, convention="deepseek_v4"):
    grad, args = draw(op, inputs, convention)
    before = map_tree(np.copy, (grad, args))
    got = run(op, grad, args, "cuda", convention)
    assert_same_bits((grad, args), before)
    same_type = run(op, grad, args, "numpy", convention)
    assert [(type(a), a.dtype) for a in leaves(got)] == [
        (type(a), a.dtype) for a in leaves(same_type)
    ]
    want = run(op, *as_float64((grad, args)), "numpy", convention)
    assert_close(got, want, TOLERANCES[inputs.dtype] * max(op.layers, 1))


@each_op()
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_matches_the_reference(op, dtype):
    assert_matches_the_reference(op, Inputs((3,), 4, 7, dtype))


def test_a_whole_layer_in_bfloat16_rounds_where_the_reference_does():
    grad, args = draw(GPU_OPS["layer"], Inputs((3,), 4, 19, ml_dtypes.bfloat16))
    got, want = (run(GPU_OPS["layer"], grad, args, backend) for backend in ("cuda", "numpy"))
    assert_close(got, want, 2**-7)  # one unit in the last place


@pytest.mark.parametrize(("n", "width"), [(1, 1), (2, 3), (5, 6), (8, 5)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_other_counts_of_streams(n, width, dtype):
    assert_matches_the_reference(GPU_OPS["layer"], Inputs((2,), n, width + 1, dtype))


def test_a_token_has_the_same_bits_alone_and_beside_nan():
    op = GPU_OPS["layer"]
    grad, (x, params) = draw(op, Inputs((6,), 4, 37, np.float32))
    x[3, 1, 2], x[4, 0, 0] = np.nan, np.inf
    out, (grad_x, _) = run(op, grad, (x, params))
    own_out, (own_grad_x, _) = run(op, grad[5], (x[5], params))
    assert_same_bits((out[5], grad_x[5]), (own_out, own_grad_x))
    assert np.isnan([out[3:5], grad_x[3:5]]).all()
    assert np.isfinite([out[:3], grad_x[:3]]).all()


def test_coefficients_broadcast_and_their_gradients_are_summed_back():
    inputs = Inputs((2, 3), 2, 3)
    args = inputs.x(), inputs.y(), inputs.shared(3, 2), inputs.shared(2, 1, 2, 2)
    got, want = (run(GPU_OPS["layer_post"], args[0], args, name) for name in ("cuda", "numpy"))
    assert_close(got, want, 1e-13)


def test_recomputation_gives_the_same_bits():
    inputs = Inputs((1,), 2, 3, np.float32)
    h, layers, f_vjps = inputs.y(), [inputs.params()] * 2, [lambda u: (u, lambda g: (g, None))] * 2
    results = [
        mhc_np.stack_vjp(h, layers, f_vjps, recompute=recompute, backend="cuda")[1](h)
        for recompute in (None, 1)
    ]
    assert_same_bits(*results)


def test_what_the_kernels_cannot_do_is_refused():
    from numba import cuda

    with pytest.raises(ValueError, match=r"at most 8 streams.*got 9"):
        mhc_np.sinkhorn(np.zeros((9, 9)), backend="cuda")
    with pytest.raises(ValueError, match=r"convention: .*got 1e-60"):
        mhc_np.sinkhorn([[0]], convention=mhc_np.Convention(guard="add", eps=1e-60), backend="cuda")
    with pytest.raises(ValueError, match=r"iterations: .*at most 10000, got 10001"):
        mhc_np.sinkhorn([[0]], 10_001, backend="cuda")
    with pytest.raises(TypeError, match=r"logits: expected a device array of float64.*int64"):
        mhc_np.sinkhorn(cuda.to_device(np.zeros((2, 2), np.int64)))
    with pytest.raises(TypeError, match="logits: expected an array on the CPU"):
        mhc_np.sinkhorn(cuda.to_device(np.zeros((2, 2))), backend="numba")


@pytest.mark.parametrize("name", ["hy4", "mhc_lite"])
@pytest.mark.parametrize("n", [1, 3, 4])
@each_op("layer", "layer-static", "constrain")
def test_the_other_named_residuals(op, n, name):
    rules = VARIANTS[name]
    assert_matches_the_reference(op, Inputs((3,), n, 5, convention=rules), rules)


@pytest.mark.parametrize("name", ["hy4", "mhc_lite", "unconstrained", "magi2"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_logit_takes_its_whole_token_under_each_residual(name, bad):
    rules = (VARIANTS | CONVENTIONS)[name]
    grad, (z,) = draw(GPU_OPS["constrain"], Inputs((3,), 3, convention=rules), rules)
    z[1, -1] = bad
    for array in leaves(run(GPU_OPS["constrain"], grad, (z,), "cuda", rules)):
        assert np.isnan(array[1]).all()
        assert np.isfinite(array[::2]).all()


@pytest.mark.parametrize(
    ("name", "n", "words"),
    [
        ("birkhoff", 4, "the residual 'birkhoff'"),
        ("blend", 4, "the residual 'Blend'"),
        ("clamped", 4, "res_clamp or gate_clamp"),
        ("motif3", 4, "res_clamp or gate_clamp"),
        ("xing4", 4, "res_clamp or gate_clamp"),
        ("mhc_lite", 6, "the residual 'permutations' with more than 5 streams"),
    ],
)
def test_a_variant_without_a_kernel_is_refused_by_name(name, n, words):
    z = np.zeros(Inputs(n=n, convention=VARIANTS[name]).m)
    options = {"convention": VARIANTS[name], "backend": "cuda"}
    with pytest.raises(ValueError, match=f"'cuda' has no kernel for {words}"):
        mhc_np.constrain(z, **options)
    with pytest.raises(ValueError, match=f"'cuda' has no kernel for {words}"):
        mhc_np.constrain_backward(None, z, **options)


def test_every_step_has_a_kernel():
    from mhc_np.backend import Backend
    from mhc_np.kernels.cuda.backend import CudaBackend

    composites = {"constrain", "constrain_backward", "head", "head_backward"}
    composites |= {"post_collapse", "coefficients_backward", "route_pre"}
    inherited = {name for name in vars(Backend) if name not in vars(CudaBackend)}
    # `clamp` refuses before its backward pass could run.
    public = {name for name in inherited if name[0] != "_"}
    assert public == composites | {"clamp_backward"}


@pytest.mark.parametrize(("n", "width"), [(4, 1061), (5, 7)], ids=["fused", "too_many_to_fuse"])
def test_device_streams_are_written_in_place(n, width, numba):
    x, *others = GPU_OPS["layer_post_pre"].arguments(Inputs((5,), n, width, np.float32))
    want = mhc_np.layer_post_pre(x, *others, backend="cuda")
    for first_out in (0, 1, 5):  # on x itself, overlapping it, and apart from it
        memory = numba.upload(np.concatenate([x, x]))
        out = memory[first_out : first_out + 5]
        got = mhc_np.layer_post_pre(memory[:5], *others, out=out)
        assert got[0] is out
        assert_same_bits(map_tree(to_host, got), want)


def test_a_refused_convention_leaves_out_as_it_was():
    from numba import cuda

    x, *others = GPU_OPS["layer_post_pre"].arguments(Inputs())
    on_device = cuda.to_device(x)
    for rules in (VARIANTS["clamped"], VARIANTS["birkhoff"], mhc_np.Convention(iterations=10**5)):
        with pytest.raises(ValueError, match="'cuda'"):
            mhc_np.layer_post_pre(on_device, *others, out=on_device, convention=rules)
    assert_same_bits(on_device.copy_to_host(), x)


@pytest.mark.parametrize("name", ["exp_add", "exp_max"])
@pytest.mark.parametrize("offset", [0, -60, 400])
def test_a_start_at_exp_under_a_guard(name, offset):
    grad, (z,) = draw(GPU_OPS["sinkhorn"], Inputs())
    got, want = (
        run(GPU_OPS["sinkhorn"], grad, (z + offset,), backend, VARIANTS[name])
        for backend in ("cuda", "numpy")
    )
    assert_close(got, want, 1e-12)


@every_dtype
@pytest.mark.parametrize(
    ("n", "width", "skipped"), [(4, 2056, 0), (4, 37, 0), (4, 8, 1), (11, 8, 0)]
)
def test_expand_and_its_backward_pass_have_the_hosts_bits(n, width, skipped, dtype, numba):
    def upload(array):
        return numba.upload(np.insert(array, [0] * skipped, 0))[skipped:].reshape(array.shape)

    inputs = Inputs((2, 3), n, width, dtype)
    h, grad = inputs.y(), inputs.x()
    got = mhc_np.expand(upload(h), n), mhc_np.expand_backward(upload(grad), upload(h), n)
    want = mhc_np.expand(h, n), mhc_np.expand_backward(grad, h, n)
    assert_same_bits(map_tree(to_host, got), want)


@pytest.mark.parametrize("states", [1, 21, 22, 50])
def test_a_history_whose_table_takes_several_launches(states):
    inputs = Inputs()
    grad, args = inputs.y(), (inputs.history(states), inputs.shared(states))
    got, want = (run(GPU_OPS["mix_history-shared"], grad, args, name) for name in ("cuda", "numpy"))
    assert_close(got, want, 1e-13)
