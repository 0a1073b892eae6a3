"""Comparisons that NaN fails, on arrays and on nested tuples and lists of them."""

import numpy as np


def leaves(tree):
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def map_tree(function, tree):
    if isinstance(tree, tuple | list):
        branches = [map_tree(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return None if tree is None else function(tree)


def as_type(tree, dtype):
    return map_tree(lambda array: array.astype(dtype), tree)


def as_float64(tree):
    return as_type(tree, np.float64)


def assert_close(got, want, tolerance, floor=0.0):
    """Within `tolerance` of the largest entry of each array, or of `floor` if that is larger."""
    for position, (a, b) in enumerate(zip(leaves(got), leaves(want), strict=True)):
        assert a.shape == b.shape, f"array {position}"
        error = np.abs(a.astype(np.float64) - b.astype(np.float64)).max(initial=0)
        allowed = tolerance * np.abs(b.astype(np.float64)).max(initial=floor)
        assert error <= allowed, f"array {position}: error {error:.3g}, allowed {allowed:.3g}"


def assert_same_bits(got, want):
    for position, (a, b) in enumerate(zip(leaves(got), leaves(want), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), f"array {position}"
        assert a.tobytes() == b.tobytes(), f"array {position}"


def random_like(tree, rng):
    return map_tree(lambda array: rng.standard_normal(array.shape).astype(array.dtype), tree)


def assert_gradients(forward, args, grad, claimed, rng, step=1e-4):
    """Hold `claimed` to 1e-7 against fourth-order differences, along random directions."""

    def loss():
        pairs = zip(leaves(forward(*args)), leaves(grad), strict=True)
        return sum((value * weight).sum() for value, weight in pairs)

    for position, (array, gradient) in enumerate(zip(leaves(args), leaves(claimed), strict=True)):
        assert gradient.shape == array.shape
        original = array.copy()
        for _ in range(2):
            direction, losses = rng.standard_normal(array.shape), {}
            for k in (-2, -1, 1, 2):
                array[...] = original + k * step * direction
                losses[k] = loss()
            array[...] = original
            numerical = (8 * (losses[1] - losses[-1]) - (losses[2] - losses[-2])) / (12 * step)
            error = abs((gradient * direction).sum() - numerical)
            # The floor is for gradients that are exactly 0, such as Sinkhorn's at n = 1.
            assert error <= 1e-7 * max(np.linalg.norm(gradient), 1e-3), f"array {position}"
