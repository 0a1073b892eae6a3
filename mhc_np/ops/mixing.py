"""The public functions that read the streams into a sublayer, and write its output back."""

from mhc_np.arrays import Array, ArrayLike
from mhc_np.backend import Post
from mhc_np.conventions import ConventionLike, as_convention
from mhc_np.ops.backends import select_for_streams
from mhc_np.ops.inputs import Coefficients, Destination, Streams, open_streams, with_token_axis


def aggregate(x: ArrayLike, h_pre: ArrayLike, *, backend: str = "auto") -> Array:
    """Compute the sublayer's input, u = Σ_j h_pre[j] · x[j].

    Parameters
    ----------
    x : (..., n, C) array
    h_pre : (..., n) array
        Any weights. Their leading axes broadcast to those of x.
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    u : (..., C) array
    """
    streams = open_streams(x, backend)
    pre = streams.coefficients("h_pre", h_pre, streams.n)
    chosen = select_for_streams(backend, streams.values, streams.n)
    return streams.restore(chosen.aggregate(streams.values, pre.values))


def aggregate_backward(
    grad: ArrayLike, x: ArrayLike, h_pre: ArrayLike, *, backend: str = "auto"
) -> tuple[Array, Array]:
    """The backward pass of `aggregate`.

    Returns
    -------
    grad_x, grad_h_pre : arrays of the shapes of x and h_pre
    """
    streams = open_streams(x, backend)
    pre = streams.coefficients("h_pre", h_pre, streams.n)
    grad = streams.gradient("grad", grad, streams.width)
    chosen = select_for_streams(backend, streams.values, streams.n)
    term, grad_pre = chosen.aggregate_backward(grad, streams.values, pre.values, alone=True)
    grad_x = chosen.add_terms(streams.values, [term])
    return streams.restore(grad_x), streams.sum_back(grad_pre, pre)


def layer_post(
    x: ArrayLike,
    y: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    *,
    out: ArrayLike = None,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> Array:
    """Mix the streams, and add the sublayer's output to them (Eq. 3).

    x_next[i] = Σ_j h_res[i, j] · x[j] + h_post[i] · y.

    A convention with `transpose` uses h_res[j, i].

    Parameters
    ----------
    x : (..., n, C) array
    y : (..., C) array
        The sublayer's output.
    h_post : (..., n) array
    h_res : (..., n, n) array
        Any coefficients, constrained or not. Their leading axes broadcast to those of x.
    out : (..., n, C) array, optional
        Receives x_next, and is returned. It has the type of x, and may be x itself.
    convention : str or Convention
    backend : {"auto", "numpy", "numba", "cuda"}

    Returns
    -------
    x_next : (..., n, C) array
    """
    streams, convention = open_streams(x, backend), as_convention(convention)
    post, *_ = check_post(streams, y, h_post, h_res)
    chosen = select_for_streams(backend, streams.values, streams.n)
    destination = Destination(out, streams, *post[1:])
    return destination.give(chosen.layer_post(post, convention, destination.direct))


def layer_post_backward(
    grad: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    *,
    convention: ConventionLike = "plain",
    backend: str = "auto",
) -> tuple[Array, Array, Array, Array]:
    """The backward pass of `layer_post`.

    Returns
    -------
    grad_x, grad_y, grad_h_post, grad_h_res : arrays of the shapes of the arguments
    """
    return layer_post_backward_into(
        grad, x, y, h_post, h_res, convention=convention, backend=backend
    )


def layer_post_backward_into(
    grad: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    h_post: ArrayLike,
    h_res: ArrayLike,
    *,
    convention: ConventionLike,
    backend: str,
    out: tuple[Array | None, Array | None] = (None, None),
) -> tuple[Array, Array, Array, Array]:
    """Run `layer_post_backward`. grad_x and grad_y may take the new, contiguous memory in `out`."""
    streams, convention = open_streams(x, backend), as_convention(convention)
    post, given_post, given_res = check_post(streams, y, h_post, h_res)
    grad = streams.gradient("grad", grad, streams.n, streams.width)
    chosen = select_for_streams(backend, streams.values, streams.n)
    out = with_token_axis(out[0], streams.n, streams.width), with_token_axis(out[1], streams.width)
    grads = chosen.layer_post_backward(grad, post, convention, out)
    return give_post_gradients(streams, grads, given_post, given_res)


def check_post(
    streams: Streams, y: ArrayLike, h_post: ArrayLike, h_res: ArrayLike
) -> tuple[Post, Coefficients, Coefficients]:
    """Check the arguments of `layer_post`. h_post and h_res are also returned with their shapes."""
    y = streams.vector("y", y)
    post = streams.coefficients("h_post", h_post, streams.n)
    res = streams.coefficients("h_res", h_res, streams.n, streams.n)
    return Post(streams.values, y, post.values, res.values), post, res


def give_post_gradients(
    streams: Streams, grads: tuple[Array, ...], post: Coefficients, res: Coefficients
) -> tuple[Array, Array, Array, Array]:
    """Give the user the four gradients of `layer_post`, in the shapes of its arguments."""
    grad_x, grad_y, grad_post, grad_res = grads
    return (
        streams.restore(grad_x),
        streams.restore(grad_y),
        streams.sum_back(grad_post, post),
        streams.sum_back(grad_res, res),
    )
