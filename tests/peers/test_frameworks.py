"""mhc_np.frameworks, through a small model that is written once for NumPy, PyTorch and JAX."""

import ml_dtypes
import numpy as np
import pytest

import mhc_np
from support.compare import assert_close, assert_gradients, assert_same_bits, leaves, map_tree
from support.table import Inputs

pytestmark = pytest.mark.peers
OPTIONS = {"backend": "numpy"}


def model(library, x, first, static, head, previous_pre, logits):
    """All four functions, with a lag, a static layer, broadcast coefficients and both exits."""
    options = {"convention": "deepseek_v41", **OPTIONS}
    for params in (first, static):
        u, h = library.layer_pre(x, params, previous_pre=previous_pre, **options)
        x, previous_pre = library.layer_post(x, u * u / 8, h.post, h.res, **options), h.pre
    mixed = library.layer_post(x, u, h.post, library.sinkhorn(logits, 3, **OPTIONS), **options)
    out = library.collapse(x, head, convention="deepseek_v4", **OPTIONS)
    return out, library.collapse(mixed, **OPTIONS), previous_pre


def loss(library, *args):
    return sum((result * result).sum() for result in model(library, *args))


def arguments(leading=(2, 3), dtype=np.float64):
    i = Inputs(leading, n=3, dtype=dtype, deviation=2)
    return i.x(), i.params(), i.static_params(), i.head(), i.coefficients(3), i.shared(3, 3)


class Torch:
    def __init__(self):
        import torch

        self.torch, self.library = torch, mhc_np.frameworks.torch

    def tensors(self, tree):
        def tensor(array):
            return self.torch.tensor(array.astype(float)).to(getattr(self.torch, array.dtype.name))

        return map_tree(tensor, tree)

    def arrays(self, tree):
        def array(tensor):
            return tensor.detach().double().numpy().astype(str(tensor.dtype).removeprefix("torch."))

        return map_tree(array, tree)

    def grad(self, function):
        """Of all the leaves, as a list. `torch.func` would refuse a static layer's None."""

        def gradient(*args):
            def of_leaves(values):
                values = iter(values)
                return function(*map_tree(lambda _: next(values), args))

            return self.torch.func.grad(of_leaves)(leaves(args))

        return gradient

    def vmap(self, function):
        return self.torch.vmap(function)

    def compile(self, function):
        return self.torch.compile(function, backend="eager")


class Jax:
    def __init__(self):
        import jax

        self.jax, self.library = jax, mhc_np.frameworks.jax
        self.vmap, self.compile = jax.vmap, jax.jit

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


@pytest.mark.filterwarnings("ignore")  # of torch.compile, about the breaks in its graph
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_match_differences(framework, compiled, rng):
    def function(*args):
        return loss(framework.library, *args)

    args, gradient = arguments(), framework.grad(function)
    tensors = framework.tensors(args)
    if compiled and isinstance(framework, Torch):  # which cannot compile torch.func around a break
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


def test_arrays_lists_and_integers_are_constants(framework):
    x, y = framework.tensors((np.ones((2, 3)), np.arange(3.0)))

    def function(y):
        return framework.library.layer_post(x, y, [1, 2], np.eye(2, dtype=int)).sum()

    assert framework.arrays(framework.grad(function)(y))[0].tolist() == [3, 3, 3]


def test_a_second_derivative_is_refused(framework):
    first = framework.grad(lambda z: framework.library.sinkhorn(z)[0, 1])
    with pytest.raises((NotImplementedError, ValueError), match=r"second derivatives|JVP"):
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
    ]:
        with pytest.raises(error, match=words):
            framework.vmap(call)(x)


@pytest.mark.filterwarnings("ignore")  # forward mode imports deprecated parts of PyTorch
def test_torch_has_jacobians_and_no_forward_mode(rng):
    import torch

    z, grad = rng.standard_normal((2, 3, 3))
    jacobian = torch.func.jacrev(mhc_np.frameworks.torch.sinkhorn)(torch.tensor(z)).numpy()
    assert_close(np.tensordot(grad, jacobian), mhc_np.sinkhorn_backward(grad, z), 1e-13)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jacfwd(mhc_np.frameworks.torch.sinkhorn)(torch.tensor(z))


def test_large_float32_arrays_pass_through_jit_without_x64():
    import jax

    i, library = Inputs((4, 64), width=256, dtype=np.float32), mhc_np.frameworks.jax
    x, params = i.x(), i.params()
    got = jax.jit(jax.grad(lambda x: library.layer_pre(x, params, **OPTIONS)[0].sum()))(x)
    want, _ = mhc_np.layer_pre_backward((np.ones_like(x[..., 0, :]), None), x, params, **OPTIONS)
    assert_same_bits(np.asarray(got), want)
