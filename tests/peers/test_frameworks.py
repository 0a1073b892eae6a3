"""mhc_np.frameworks, through a small model that is written once for NumPy, PyTorch and JAX."""

import gc
import inspect
import sys
import threading
import weakref
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from mhc_np import origins
from mhc_np.backend import Backend
from mhc_np.frameworks import calls, openmp
from mhc_np.kernels.runtime import threads
from support.compare import assert_close, assert_gradients, assert_same_bits, leaves, map_tree
from support.processes import python
from support.table import Blend, Inputs

# Compiling, exporting and forward mode import deprecated parts of PyTorch.
pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")]
OPTIONS = {"backend": "numpy"}


def model(library, x, first, static, head, previous_pre, logits, matrix):
    """Every function, with a lag, a static layer, broadcast coefficients and both exits."""
    options = {"convention": "deepseek_v41", **OPTIONS}
    for params in (first, static):
        u, h = library.layer_pre(x, params, previous_pre=previous_pre, **options)
        x, previous_pre = library.layer_post(x, u * u / 8, h.post, h.res, **options), h.pre
    mixed = library.layer_post(x, u, h.post, library.sinkhorn(logits, 3, **OPTIONS), **options)
    out = library.collapse(x, head, convention="deepseek_v4", **OPTIONS)
    summed = library.collapse(mixed, **OPTIONS)
    return (
        library.history_skip(out, [summed, u], logits[0], temperature=4, **OPTIONS),
        library.history_skip(u, (out, summed), matrix, constraint="matrix", **OPTIONS),
        library.project_simplex(u, 3.0, **OPTIONS),
        library.project_identity_preserving(out, 0.2, 5, method="euclidean", **OPTIONS),
        previous_pre,
    )


def loss(library, *args):
    return sum((result * result).sum() for result in model(library, *args))


def arguments(leading=(2, 3), dtype=np.float64, seed=0):
    i = Inputs(leading, n=3, dtype=dtype, deviation=2, rng=np.random.default_rng(seed))
    layers = i.params(), i.static_params()
    return i.x(), *layers, i.head(), i.coefficients(3), i.shared(3, 3), i.shared(5, 5, 2)


def flat(function, like):
    """The function of the leaves of its arguments. `torch.func` refuses a static layer's None."""

    def of_leaves(*values):
        values = iter(values)
        return function(*map_tree(lambda _: next(values), like))

    return of_leaves


class Torch:
    def __init__(self):
        import torch

        self.torch, self.library = torch, mhc_np.frameworks.torch
        self.vmap, self.jacrev, self.jacfwd = torch.vmap, torch.func.jacrev, torch.func.jacfwd

    def tensors(self, tree):
        def tensor(array):
            return self.torch.tensor(array.astype(float)).to(getattr(self.torch, array.dtype.name))

        return map_tree(tensor, tree)

    def arrays(self, tree):
        def array(tensor):
            return tensor.detach().double().numpy().astype(str(tensor.dtype).removeprefix("torch."))

        return map_tree(array, tree)

    def grad(self, function):
        """Of all the leaves, as a list."""

        def gradient(*args):
            of_list = self.torch.func.grad(lambda values: flat(function, args)(*values))
            return of_list(leaves(args))

        return gradient

    def compile(self, function):
        self.torch.compiler.reset()
        return self.torch.compile(function, backend="aot_eager", fullgraph=True)


class Jax:
    def __init__(self):
        import jax

        self.jax, self.library = jax, mhc_np.frameworks.jax
        self.vmap, self.jacrev, self.jacfwd, self.compile = (
            jax.vmap,
            jax.jacrev,
            jax.jacfwd,
            jax.jit,
        )

    def tensors(self, tree):
        return map_tree(self.jax.numpy.asarray, tree)

    def arrays(self, tree):
        return map_tree(np.asarray, tree)

    def grad(self, function):
        return lambda *args: leaves(self.jax.grad(lambda args: function(*args))(args))


@pytest.fixture(params=[Torch, Jax])
def framework(request):
    import jax

    was_on = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield request.param()
    jax.config.update("jax_enable_x64", was_on)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("leading", [(), (2, 3), (0,)])
def test_results_have_the_bits_and_types_of_numpys(framework, leading, dtype):
    args = arguments(leading, dtype)
    got = model(framework.library, *framework.tensors(args))
    assert_same_bits(framework.arrays(got), model(mhc_np, *args))


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_match_differences(framework, compiled, rng):
    def function(*args):
        return loss(framework.library, *args)

    args, gradient = arguments(), framework.grad(function)
    tensors = framework.tensors(args)
    if compiled and isinstance(framework, Torch):  # as a model is trained
        wanted = [tensor.requires_grad_() for tensor in leaves(tensors)]
        grads = framework.torch.autograd.grad(framework.compile(function)(*tensors), wanted)
    else:
        grads = (framework.compile(gradient) if compiled else gradient)(*tensors)
    assert_gradients(lambda *a: loss(mhc_np, *a), args, 1.0, framework.arrays(grads), rng)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_gradients_have_the_types_of_the_arguments(framework, dtype):
    x, params = map_tree(lambda array: array.astype(dtype), arguments()[:2])

    def function(x, params):
        return framework.library.layer_pre(x, params, **OPTIONS)[0].sum()

    want = mhc_np.layer_pre_backward((np.ones((2, 3, 5)), None), x, params, **OPTIONS)
    for gradient in (framework.grad(function), framework.vmap(framework.grad(function))):
        got = framework.arrays(gradient(*framework.tensors((x, params))))
        assert_same_bits(got, map_tree(lambda array: array.astype(dtype), want))
        x, params, want = map_tree(lambda array: array[None], (x, params, want))


def test_vmap_gives_each_sample_its_own_gradients_of_shared_parameters(framework):
    x, *rest = framework.tensors(arguments((3,)))
    samples = framework.tensors(arguments((2, 3))[0])

    def of_sample(x):
        return framework.grad(lambda *args: loss(framework.library, *args))(x, *rest)

    got = framework.arrays(framework.vmap(of_sample)(samples))
    for k, x in enumerate(samples):
        assert_close([array[k] for array in got], framework.arrays(of_sample(x)), 1e-14)


def test_the_signatures_are_numpys_without_out(framework):
    def described(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.name != "out"]

    for name in framework.library.__all__:
        assert described(getattr(framework.library, name)) == described(getattr(mhc_np, name))


def test_arrays_lists_and_integers_are_constants(framework):
    x, y = framework.tensors((np.ones((2, 3)), np.arange(3.0)))

    def function(y):
        return framework.library.layer_post(x, y, [1, 2], np.eye(2, dtype=int)).sum()

    assert framework.arrays(framework.grad(function)(y))[0].tolist() == [3, 3, 3]


def test_a_second_derivative_is_refused(framework):
    first = framework.grad(lambda z: framework.library.sinkhorn(z)[0, 1])
    with pytest.raises(NotImplementedError, match="second derivatives"):
        framework.grad(lambda z: first(z)[0][0, 0])(framework.tensors(np.eye(2)))


def test_bad_arguments_raise_the_usual_errors_even_while_tracing(framework):
    (x, params, *_), library = framework.tensors(arguments()), framework.library
    for call, error, words in [
        (lambda x: library.layer_pre(x[:, :2], params), ValueError, "params.bias: expected"),
        (lambda x: library.layer_pre(x, params[:2]), TypeError, "params: expected a tuple"),
        (lambda x: library.layer_pre(x, params, convention="deepseek_v41"), ValueError, "previous"),
        (lambda x: library.layer_post(x, None, x, x), TypeError, "y: expected an array"),
        (lambda x: library.collapse(None), TypeError, "x: expected an array"),
        (lambda x: library.collapse(x, backend="cuda"), ValueError, "backend: expected"),
        (lambda x: library.collapse(x, convention=3), TypeError, "convention: expected"),
        (lambda x: library.collapse(x > 0), TypeError, "x: expected an array"),
        (lambda x: library.layer_pre(x, (None, *params[1:])), TypeError, "params.weight: expected"),
        (lambda x: library.sinkhorn(x[..., :3], True), TypeError, "iterations: expected"),
        (lambda x: library.project_simplex(x, x), TypeError, "temperature: expected"),
        (lambda x: library.history_skip(x, [x, x[0]], [0.0]), ValueError, r"history\[1\]: exp"),
        # With the batch axis, each of these samples would pass for a good argument.
        (lambda x: library.collapse(x[0, 0]), ValueError, r"x: expected .* got \(5,\)"),
        (lambda x: library.sinkhorn(x[0, 0, :2]), ValueError, "logits: expected"),
        (lambda x: library.project_simplex(x.sum()), ValueError, "logits: expected"),
        (lambda x: library.history_skip(x, x.sum(), [0.0]), ValueError, "history: expected"),
        (lambda x: library.history_skip(x, [x], x.sum()), ValueError, "logits: expected"),
    ]:
        with pytest.raises(error, match=words):
            framework.vmap(call)(x)


def test_there_are_jacobians_and_no_forward_mode(framework, rng):
    z, grad = rng.standard_normal((2, 3, 3))
    jacobian = framework.arrays(framework.jacrev(framework.library.sinkhorn)(framework.tensors(z)))
    assert_close(np.tensordot(grad, jacobian), mhc_np.sinkhorn_backward(grad, z), 1e-13)
    with pytest.raises(NotImplementedError, match="forward mode"):
        framework.jacfwd(framework.library.sinkhorn)(framework.tensors(z))


def stacked(*samples):
    return [np.stack(arrays) for arrays in zip(*map(leaves, samples), strict=True)]


# The leaves are x, 3 of the first layer, the static bias, 3 of the head, and then 8, 9 and 10.
@pytest.mark.parametrize("mapped", [(0, 8), (2,), (4, 9), (8, 10), (0, 5), tuple(range(11))])
def test_vmap_over_any_arguments_is_a_loop_and_so_are_its_gradients(framework, mapped, rng):
    like = arguments((2,))
    batches = stacked(like, arguments((2,), seed=1))
    args = [batch if k in mapped else batch[0] for k, batch in enumerate(batches)]
    axes = tuple(0 if k in mapped else None for k in range(len(args)))

    def looped(*args):
        samples = [[a[k] if axis == 0 else a for a, axis in zip(args, axes)] for k in range(2)]  # noqa: B905
        return stacked(*(flat(lambda *a: model(mhc_np, *a), like)(*sample) for sample in samples))

    function = framework.vmap(flat(lambda *a: model(framework.library, *a), like), axes)
    tensors = framework.tensors(args)
    assert_close(framework.arrays(function(*tensors)), looped(*args), 1e-13)
    grads = framework.grad(lambda *a: sum((r * r).sum() for r in function(*a)))(*tensors)
    assert_gradients(
        lambda *a: sum((r * r).sum() for r in looped(*a)), args, 1.0, framework.arrays(grads), rng
    )


def test_nested_vmaps_over_other_axes(framework):
    i = Inputs((3, 2))
    x, layers = i.x(), [i.params(), i.params()]

    def layer(library, x, *params):
        u, h = library.layer_pre(x, params, **OPTIONS)
        return library.layer_post(x, u, h.post, h.res[0], **OPTIONS)

    over_samples = framework.vmap(lambda *a: layer(framework.library, *a), (1, None, None, None))
    got = framework.vmap(over_samples, (None, 0, 0, 0))(*framework.tensors([x, *stacked(*layers)]))
    want = [[layer(mhc_np, x[:, k], *params) for k in range(2)] for params in layers]
    assert_close(framework.arrays(got), np.array(want), 1e-14)


@pytest.mark.parametrize("mapped", [(0, 8), tuple(range(11))])
def test_vmap_of_an_empty_batch(framework, mapped):
    like = arguments((2,))
    args = [a[None][:0] if k in mapped else a for k, a in enumerate(leaves(like))]
    axes = tuple(0 if k in mapped else None for k in range(len(args)))
    function = flat(lambda *args: model(framework.library, *args), like)
    got = framework.vmap(function, axes)(*framework.tensors(args))
    assert_same_bits(framework.arrays(got), [want[None][:0] for want in model(mhc_np, *like)])


def test_vmap_with_shared_parameters_runs_each_pass_once(framework, monkeypatch):
    tokens, steps = [], {name: getattr(Backend, name) for name in ("aggregate", "add_terms")}
    for name, step in steps.items():
        monkeypatch.setattr(
            Backend, name, lambda b, x, *a, s=step: tokens.append(len(x)) or s(b, x, *a)
        )
    x, params, *_ = framework.tensors(arguments((4, 3)))

    def total(x, params):
        return framework.library.layer_pre(x, params, **OPTIONS)[0].sum()

    framework.grad(lambda x, params: framework.vmap(total, (0, None))(x, params).sum())(x, params)
    framework.vmap(framework.grad(lambda x: total(x, params)))(x)
    assert [count for count in tokens if count] == [12] * 4


@pytest.mark.parametrize("convention", ["deepseek_v4", "deepseek_v41", "motif3"])
def test_the_backward_pass_uses_what_the_kernels_saved(framework, convention, monkeypatch):
    i, options = Inputs((2, 3), dtype=np.float32), {"convention": convention, "backend": "numba"}
    x, params, y, grad, grad_u = i.x(), i.params(), i.y(), i.x(), i.y()
    previous = i.coefficients(4) if convention == "deepseek_v41" else None
    _, h = mhc_np.layer_pre(x, params, previous_pre=previous, **options)
    *through_post, post, res = mhc_np.layer_post_backward(grad, x, y, h.post, h.res, **options)
    upstream = grad_u, (None, post, res)
    want = mhc_np.layer_pre_backward(upstream, x, params, previous_pre=previous, **options)
    monkeypatch.setattr("mhc_np.kernels.cpu.backend.CpuBackend.compute_logits", None)
    grad, grad_u = framework.tensors((grad, grad_u))

    def function(x, y, first_x, params, previous):
        u, h = framework.library.layer_pre(first_x, params, previous_pre=previous, **options)
        x_next = framework.library.layer_post(x, y, h.post, h.res, **options)
        return (x_next * grad).sum() + (u * grad_u).sum()

    gradient, tensors = framework.grad(function), framework.tensors((x, y, x, params, previous))
    assert_same_bits(framework.arrays(gradient(*tensors)), (through_post, want))
    if isinstance(framework, Jax):  # where the kernels write into XLA's buffers
        got = framework.compile(gradient)(*tensors)
        assert_same_bits(framework.arrays(got), (through_post, want))


@pytest.mark.parametrize("backends", [("numpy", "numba"), ("numba", "numpy")])
def test_the_two_passes_may_land_on_different_backends(backends, monkeypatch):
    framework, i = Torch(), Inputs(dtype=np.float32)
    x, params = i.x(), i.params()
    tensors = map_tree(lambda tensor: tensor.requires_grad_(), framework.tensors((x, params)))
    monkeypatch.setattr("mhc_np.ops.backends._setting", backends[0])
    u, _ = framework.library.layer_pre(*tensors)
    mhc_np.set_backend(backends[1])
    got = framework.torch.autograd.grad(u.sum(), leaves(tensors))
    want = mhc_np.layer_pre_backward((np.ones((3, 5)), None), x, params, **OPTIONS)
    assert_close(framework.arrays(got), want, 1e-5)


@pytest.mark.parametrize("states", [0, 2, 4])
def test_a_history_may_be_one_tensor_of_any_length(framework, states):
    i = Inputs((2, 3))
    x, history, logits = i.x(), np.array([i.x() for _ in range(4)])[:states], i.shared(2, 3)
    options = {"constraint": "identity", "method": "softmax", **OPTIONS}

    def function(*args):
        return framework.library.history_skip(*args, **options).sum()

    got = framework.grad(function)(*framework.tensors((x, history, logits)))
    want = mhc_np.history_skip_backward(np.ones_like(x), x, history, logits, **options)
    assert_same_bits(framework.arrays(got), want)
    mapped = framework.vmap(framework.grad(function), (0, 1, 0))
    grad_x, grad_history, grad_logits = framework.arrays(
        mapped(*framework.tensors((x, history, logits)))
    )
    assert_close((grad_x, grad_history.swapaxes(0, 1), grad_logits), want, 1e-14)


def test_a_checkpoints_parameters_refuse_the_default_convention(framework):
    x, params, _, head, *_ = arguments()
    origins.remember_model([params], head, mhc_np.CONVENTIONS["glm5"], ())
    for call, loaded in (framework.library.layer_pre, params), (framework.library.collapse, head):
        with pytest.raises(ValueError, match="checkpoint of glm5"):
            call(framework.tensors(x), loaded)
    framework.library.layer_pre(framework.tensors(x), params, convention="plain", **OPTIONS)


class Scaled(Blend):
    def __init__(self, factor):
        self.factor = factor

    def forward(self, z, n):
        return self.factor * super().forward(z, n)

    def backward(self, grad, z, n):
        return self.factor * super().backward(grad, z, n)


def test_a_users_residual_is_differentiated_and_then_let_go(framework):
    convention = mhc_np.Convention(residual=Scaled(2))
    i, options = Inputs(convention=convention), {"convention": convention, **OPTIONS}
    x, params = i.x(), i.params()
    got = framework.grad(lambda *a: framework.library.layer_pre(*a, **options)[1].res[0, 1, 1])(
        *framework.tensors((x, params))
    )
    grad = np.zeros((3, 4, 4))
    grad[0, 1, 1] = 1
    want = mhc_np.layer_pre_backward((None, (None, None, grad)), x, params, **options)
    assert_same_bits(framework.arrays(got), want)

    unused = Scaled(3)
    key, watcher = calls.key_of(unused), weakref.ref(unused)
    del unused
    gc.collect()
    assert watcher() is None
    with pytest.raises(RuntimeError, match="Scaled"):
        calls.call_of("layer_pre", ["x"], OPTIONS | {"convention": {"residual": key}})


# PyTorch alone


def test_torch_compiles_again_for_other_options_and_not_for_other_sizes():
    framework, i = Torch(), Inputs()
    bias, plain = i.static_params().bias, mhc_np.Convention(iterations=2)

    def function(library, x, convention, temperature):
        params = None, bias[: 24 if isinstance(convention.residual, str) else 12], None
        u, h = library.layer_pre(x, params, convention=convention, **OPTIONS)
        return library.project_simplex(u, temperature, **OPTIONS), h

    def check(convention, temperature, tokens):
        x = Inputs((tokens,)).x()
        got = compiled(framework.library, framework.tensors(x), convention, temperature)
        assert_same_bits(framework.arrays(got), function(mhc_np, x, convention, temperature))

    compiled = framework.compile(function)
    for k in (1, 2, 3):
        check(replace(plain, iterations=k, pre_eps=k / 8), k / 2, 1 + k)
    for convention in [replace(plain, residual=Scaled(k)) for k in (1, 2)]:
        check(convention, 1.0, 4)
    with framework.torch.compiler.set_stance("fail_on_recompile"):
        check(convention, 1.0, 7)


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_graph_of_make_fx_is_right_on_new_inputs(mode):
    from torch.fx.experimental.proxy_tensor import make_fx

    framework, like = Torch(), arguments()
    gradient = flat(framework.grad(lambda *args: loss(framework.library, *args)), like)
    graph = make_fx(gradient, tracing_mode=mode)(*framework.tensors(leaves(like)))
    new = framework.tensors(leaves(arguments((2, 3) if mode == "real" else (4, 3), seed=1)))
    assert_same_bits(framework.arrays(graph(*new)), framework.arrays(gradient(*new)))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_with_its_convention_and_can_be_trained(strict, tmp_path):
    import torch

    framework, i = Torch(), Inputs((3,))
    options = {"convention": mhc_np.Convention(iterations=2, post_scale=1.5), **OPTIONS}
    params = i.params()

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias, self.scale = map(torch.nn.Parameter, framework.tensors(params))

        def forward(self, x):
            u, h = framework.library.layer_pre(x, (self.weight, self.bias, self.scale), **options)
            return framework.library.layer_post(x, u, h.post, h.res, **options)

    example, sizes = framework.tensors(i.x()), [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(Layer(), (example,), dynamic_shapes=sizes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    calls.parse.cache_clear()
    loaded, x = torch.export.load(tmp_path / "layer.pt2").module(), Inputs((7,)).x()
    want, pullback = mhc_np.layer_vjp(x, params, lambda u: (u, lambda g: (g, None)), **options)
    got = loaded(framework.tensors(x))
    assert_same_bits(framework.arrays(got), want)
    grad_x, grad_params, _ = pullback(np.ones_like(x))
    grads = torch.autograd.grad(got.sum(), list(loaded.parameters()))
    assert_close(framework.arrays(grads), grad_params, 1e-12)
    grads = framework.grad(lambda x: loaded(x).sum())(framework.tensors(x))
    assert_close(framework.arrays(grads), grad_x, 1e-12)


def test_no_grad_holds_at_every_level_of_torch_func():
    import torch

    def inner(z):
        return (z * torch.no_grad()(mhc_np.frameworks.torch.sinkhorn)(z)).sum()

    z = torch.eye(2)
    assert torch.func.grad(lambda z: torch.func.grad(inner)(z)[0, 0] + z.sum())(z).eq(1).all()


def test_torch_compile_takes_numpys_scalars_as_options(rng):
    framework, z = Torch(), rng.standard_normal((3, 3))
    compiled = framework.torch.compile(
        lambda z, count: framework.library.sinkhorn(z, count, **OPTIONS), backend="eager"
    )
    for count in np.arange(1, 3):
        got = compiled(framework.tensors(z), count)
        assert_same_bits(framework.arrays(got), mhc_np.sinkhorn(z, count, **OPTIONS))


def test_the_operators_still_read_a_call_as_it_was_first_saved(rng):
    framework, z = Torch(), rng.standard_normal((3, 3))
    text = """{"function": "sinkhorn", "arguments": ["logits"], "options": {"backend": "numpy",
        "iterations": 2, "convention": {"residual": "sinkhorn", "first": "column"}}}"""
    got = framework.torch.ops.mhc_np.sinkhorn([framework.tensors(z)], text)
    assert_same_bits(framework.arrays(got), mhc_np.sinkhorn(z, 2, convention="paper", **OPTIONS))


def test_every_operator_passes_opcheck():
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    framework, seen = Torch(), {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args, kwargs=None):
            if operator.namespace == "mhc_np":
                seen.setdefault(operator, args)
            return operator(*args, **kwargs or {})

    tensors = map_tree(torch.Tensor.requires_grad_, framework.tensors(arguments()))
    with Recorder():
        loss(framework.library, *tensors).backward()
    assert len(seen) == 2 * len(calls.FUNCTIONS)
    for operator, (tensors, text) in seen.items():
        tracked = [t.is_floating_point() and "backward" not in operator.name() for t in tensors]
        tensors = [
            t.detach().requires_grad_(flag) for t, flag in zip(tensors, tracked, strict=True)
        ]
        torch.library.opcheck(operator, (tensors, text))


@pytest.mark.parametrize("dtype", [np.float64, ml_dtypes.bfloat16])
def test_meta_tensors_get_shapes_types_and_errors(dtype):
    framework, args = Torch(), arguments(dtype=dtype)
    tensors = map_tree(lambda t: t.to("meta").requires_grad_(), framework.tensors(args))
    got = model(framework.library, *tensors)
    assert [(t.device.type, t.shape, str(t.dtype)) for t in got] == [
        ("meta", want.shape, f"torch.{want.dtype}") for want in model(mhc_np, *args)
    ]
    sum(t.sum() for t in got).backward()
    assert all(t.grad.shape == t.shape for t in leaves(tensors))
    assert framework.library.layer_pre(framework.tensors(args[0]), tensors[1])[0].is_meta
    huge = tensors[0].new_empty(10**6, 10**6, 3, 5)
    assert framework.library.layer_pre(huge, tensors[1])[0].shape == (10**6, 10**6, 5)
    with pytest.raises(ValueError, match=r"params\.weight: expected"):
        framework.library.layer_pre(tensors[0][..., :4], tensors[1])


def test_batched_gradients_are_a_loop():
    import torch

    framework, like = Torch(), arguments((2,))
    function = flat(lambda *args: model(framework.library, *args)[1], like)
    tensors = tuple(framework.tensors(leaves(like)))
    got, want = (
        framework.arrays(torch.autograd.functional.jacobian(function, tensors, vectorize=vectorize))
        for vectorize in (True, False)
    )
    assert_close(got, want, 1e-13)


@pytest.fixture
def two_threads(restore_threads):
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(2)
    mhc_np.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_large_results_have_the_same_bits_in_reused_memory_and_on_torchs_threads(two_threads):
    framework, i, kept = Torch(), Inputs((2, 150), width=512, dtype=np.float32), []
    params = i.params()
    for step in range(4):
        x, y, grad = i.x(), i.y(), i.x()
        _, h = mhc_np.layer_pre(x, params)
        want = (
            mhc_np.layer_post(x, y, h.post, h.res),
            mhc_np.layer_post_backward(grad, x, y, *h[1:]),
        )
        _, got_h = framework.library.layer_pre(*framework.tensors((x, params)))
        tensors = [t.requires_grad_() for t in (*framework.tensors((x, y)), *got_h[1:])]
        x_next = framework.library.layer_post(*tensors)
        got = x_next, framework.torch.autograd.grad(x_next, tensors, framework.tensors(grad))
        if step % 2:  # a view alone keeps its memory from being reused
            kept.append(
                map_tree(lambda array: array[1], (map_tree(lambda t: t.detach(), got), want))
            )
    for got, want in kept:
        assert_same_bits(framework.arrays(got), want)


@pytest.mark.skipif(sys.platform != "linux", reason="only there are OpenMP's threads borrowed")
def test_chunks_run_on_both_of_torchs_threads_and_their_errors_come_back(two_threads):
    import torch

    meeting, names = threading.Barrier(2, timeout=60), set()

    def work(start, stop):
        names.add(threading.current_thread().name)
        meeting.wait()
        if threading.current_thread() is not caller:
            raise KeyError(start)

    caller, token = threading.current_thread(), threads.borrowed_team.set(openmp.team_of(torch))
    try:
        with pytest.raises(KeyError):
            threads.run_in_chunks(work, 2, 1)
    finally:
        threads.borrowed_team.reset(token)
    assert len(names - {"mhc_np"}) == 2


# JAX alone


def test_the_lowering_for_accelerators_gives_the_same_bits():
    import jax

    z = Inputs(dtype=np.float32).logits(4, 4)
    call = calls.call_of("sinkhorn", ["logits"], OPTIONS)
    got = jax.jit(lambda z: mhc_np.frameworks.jax._through_host(z, call=call))(z)
    assert_same_bits(map_tree(np.asarray, got), mhc_np.sinkhorn(z, **OPTIONS))


def test_large_arrays_pass_through_jit_on_one_cpu_and_through_shards():
    python(
        """
        import os
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        import jax, numpy as np, mhc_np
        from jax.sharding import PartitionSpec as P

        x = np.random.default_rng(0).standard_normal((256, 4, 256), np.float32)
        params, library = mhc_np.init_params(4, 256, rng=0), mhc_np.frameworks.jax
        want = mhc_np.layer_vjp(x, params, lambda u: (u, lambda g: (g, None)))[1](x)[:2]

        def layer(x, params):
            u, h = library.layer_pre(x, params)
            return library.layer_post(x, u, h.post, h.res)

        def check(function, *args):
            got = jax.jit(lambda *args: jax.vjp(function, *args)[1](args[0]))(*args)
            for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
                assert abs(np.asarray(a) - b).max() <= 1e-4 * abs(b).max()

        check(jax.checkpoint(layer), x, params)
        for kind in jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit:
            mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,))
            with jax.set_mesh(mesh):
                args = jax.device_put(x, P("data")), jax.device_put(params, P())
                check(jax.shard_map(layer, in_specs=(P("data"), P()), out_specs=P("data")), *args)
                check(layer, *args)
        """,
        JAX_NUM_CPU_DEVICES="2",
        MHC_NP_BACKEND="numpy",
    )
