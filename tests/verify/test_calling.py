"""What a port may say that it does not do, and what it may promise."""

import numpy as np
import pytest

import mhc_np
from mhc_np import CONVENTIONS, verify
from support import honest_port
from support.ports import NumpyPort

V4 = CONVENTIONS["deepseek_v4"]
PORT = NumpyPort(V4)


def check(op, fn, *contract, **how):
    how = {"convention": V4, "strict": True, "level": "quick"} | how
    return verify.check(op, fn, contract=contract, **how)


def names(report):
    return [fault.name for fault in report.faults]


def test_a_wrong_word_gets_the_right_ones():
    with pytest.raises(ValueError, match=r"contract: .*contiguous.*batch_invariant.*'dense'"):
        check("aggregate", PORT.aggregate, "dense")


def test_a_port_may_refuse_views_and_zero_tokens():
    def picky(x, h_pre):
        assert x.flags.c_contiguous, "a view"
        assert len(x), "no tokens"
        return PORT.aggregate(x, h_pre)

    how = {"level": "standard", "widths": [32]}
    report = check("aggregate", picky, "contiguous", "nonempty", **how)
    assert report.passed, report
    assert {"views", "tokens_0"} <= report.skipped.keys()
    assert "float32, contiguous, nonempty: passed" in str(report)
    for word, message in (("contiguous", "no tokens"), ("nonempty", "a view")):
        (fault,) = check("aggregate", picky, word, cases=["mild", "views", "tokens_0"]).faults
        assert message in fault.message


def post_in_place(x, y, h_post, h_res):
    x[...] = PORT.layer_post(x, y, h_post, h_res)
    return x


def post_backward_in_place(grad, *inputs):
    grad[...], *others = honest_port.layer_post_backward(grad, *inputs)
    return grad, *others


@pytest.mark.parametrize(
    ("op", "fn"), [("layer_post", post_in_place), ("layer_post_backward", post_backward_in_place)]
)
def test_a_port_may_write_in_place(op, fn):
    check(op, fn, "in_place", level="standard", widths=[32], tokens=[16, 65]).raise_if_failed()
    assert names(check(op, fn, cases=["mild"])) == ["mutates_input"]


@pytest.mark.parametrize("position", [0, 1])
def test_in_place_allows_no_other_change(position):
    def scribbling(*inputs):
        x_next = PORT.layer_post(*inputs)
        inputs[position][...] = 0
        return x_next

    assert names(check("layer_post", scribbling, "in_place", cases=["mild"])) == ["mutates_input"]


def split_k(parts_for):
    """Token by token, so that only the count of parts can change the bits."""

    def projection(x, weight):
        v = x.reshape(len(x), weight.shape[1])
        pieces = np.array_split(np.arange(v.shape[1]), parts_for(len(x)))
        dots = [sum((weight[:, k] * row[k]).sum(1) for k in pieces) for row in v]
        return np.reshape(dots, (len(x), len(weight))), (v * v).sum(1)

    return projection


def test_a_split_k_count_that_follows_the_token_count_breaks_batch_invariance():
    check("projection", split_k(lambda tokens: 4), "batch_invariant").raise_if_failed()
    following = split_k(lambda tokens: 4 if tokens < 32 else 2)
    check("projection", following).raise_if_failed()
    (fault,) = check("projection", following, "batch_invariant").faults
    assert fault.name == "batch_dependent"
    assert fault.case == "tokens_33"


def test_bits_that_depend_on_the_place_in_the_batch_break_it_too():
    def fn(x, weight):
        first, second = (split_k(lambda _, k=k: k)(x, weight) for k in (2, 4))
        return np.where(np.arange(len(x))[:, None] < 40, first[0], second[0]), first[1]

    report = check("projection", fn, "batch_invariant", tokens=[64])
    assert names(report) == ["batch_dependent"]
    assert report.not_checked == ["batch_invariant"]


def test_files_cannot_show_batch_invariance():
    inputs = {"x": np.ones((2, 4, 8), np.float32), "h_pre": np.ones((2, 4), np.float32)}
    how = {"convention": V4, "contract": ["batch_invariant"]}
    report = verify.compare("aggregate", inputs, {"u": inputs["x"].sum(1)}, **how)
    assert (report.passed, report.not_checked) == (True, ["batch_invariant"])


def by_conjugate_gradients(convention, rescales=True, slip=1):
    """Solves [[I, P], [Pᵀ, I]] [a, b] = the sums of P ⊙ grad, with 1e-10 in its divisions."""

    def backward(grad, z):
        p, n = NumpyPort(convention).sinkhorn(z), z.shape[-1]
        size = np.abs(grad).max((1, 2), keepdims=True) if rescales else np.float32(1)
        grad = grad / np.where(size > 0, size, 1)
        eye = np.broadcast_to(np.eye(n, dtype=p.dtype), p.shape)
        system = np.block([[eye, p], [p.mT, eye]])
        rest = np.concatenate([(p * grad).sum(2), (p * grad).sum(1)], 1)[..., None]
        solution, direction, tiny = 0 * rest, rest, np.float32(1e-10)
        for _ in range(2 * n):
            squares = rest.mT @ rest
            step = squares / (direction.mT @ system @ direction + tiny)
            solution, rest = solution + step * direction, rest - step * (system @ direction)
            direction = rest + rest.mT @ rest / (squares + tiny) * direction
        return size * p * (grad - solution[:, :n] - np.float32(slip) * solution[:, n:].mT)

    return backward


def at_the_limit(grad, z):
    return mhc_np.project_birkhoff_backward(grad, z)


@pytest.mark.parametrize("level", ["quick", pytest.param("standard", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["plain", "deepseek_v4"])
def test_a_declared_gradient_of_the_limit_passes(name, level):
    for fn in (by_conjugate_gradients(CONVENTIONS[name]), at_the_limit):
        how = {"convention": name, "level": level, "strict": False}
        check("sinkhorn_backward", fn, "implicit_gradient", **how).raise_if_failed()


@pytest.mark.slow
def test_an_undeclared_one_is_told_of_the_contract():
    (fault,) = check("sinkhorn_backward", at_the_limit).faults
    assert fault.name == "implicit_gradient"
    assert '"implicit_gradient"' in fault.message


def test_a_solver_with_an_absolute_guard_fails_on_small_gradients():
    fn = by_conjugate_gradients(V4, rescales=False)
    (fault,) = check("sinkhorn_backward", fn, "implicit_gradient").faults
    assert (fault.name, fault.case) == ("unknown", "small_gradients")


@pytest.mark.slow
def test_the_contract_excuses_no_other_gradient():
    slightly_off = by_conjugate_gradients(V4, slip=1.005)
    assert not check("sinkhorn_backward", slightly_off, "implicit_gradient").passed
    (fault,) = check("sinkhorn_backward", honest_port.sinkhorn_backward, "implicit_gradient").faults
    assert fault.name == "implicit_gradient"


def test_vectors_record_the_contract(run, tmp_path):
    flags = "--op", "sinkhorn_backward", "--convention", "plain", "--cases", "wide_logits"
    assert run("vectors", tmp_path / "v", *flags, "--contract", "implicit_gradient")[0] == 0
    case = tmp_path / "v" / "sinkhorn_backward" / "wide_logits"
    with np.load(case / "inputs.npz") as inputs:
        np.savez(case / "outputs.npz", grad_logits=at_the_limit(*inputs.values()))
    status, text = run("verify", tmp_path / "v")
    assert (status, "implicit_gradient: passed" in text) == (0, True), text
