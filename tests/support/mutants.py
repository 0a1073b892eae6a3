"""Faults that nobody chose: seeded changes to the source of an honest port. No mhc_np here."""

import ast
import copy
import random
from pathlib import Path
from typing import NamedTuple

import numpy as np

SOURCE = Path(__file__).with_name("honest_port.py").read_text("utf-8")
INPUTS = {
    "sinkhorn": "h_res",
    "aggregate": "x h_pre",
    "layer_post": "x y h_post h_res",
    "layer_pre": "x weight bias scale",
    "layer": "x y weight bias scale",
    "head": "x weight bias scale",
    "sinkhorn_backward": "grad_res h_res",
    "aggregate_backward": "grad_u x h_pre",
    "layer_post_backward": "grad_x x y h_post h_res",
    "layer_pre_backward": "grad_u grad_post grad_res x weight bias scale",
    "head_backward": "grad_u x weight bias scale",
}
# A mutant counts if, in float64, it moves some token's result by this much of its largest entry.
VISIBLE = 1e-4
TILES = [2**k for k in range(1, 13)]
FORMULA_CHANGES = "operator", "constant", "index", "axis"
# The conditions on tokens and width by which kernels choose among their code paths.
PATHS = (
    "tokens == 1",
    "tokens <= 8",
    "16 < tokens <= 64",
    "64 < tokens <= 128",
    "tokens > 64",
    "tokens >= 512",
    "tokens > 65535",
    "width % 128 == 0",
    "width % 8 != 0",
    "width == 2560",
    "width >= 4096",
    "tokens <= 8 and width % 128 == 0",
    "tokens > 64 and width == 4096",
    "tokens >= 512 and width > 4096",
)
# The steps to which a line of the source belongs: by what it assigns, or else by its function.
STEPS = {
    "projection": "w grad_weight",
    "norm": "r along",
    "projection norm": "v mixes grad_v",
    "logits": "parts scales grad_mixes grad_bias by_logit grad_scale",
    "pre_gate": "h_pre by_pre",
    "post_gate": "by_post",
    "pre_gate post_gate": "sigmoid sigmoid_slope",
    "residual": "sinkhorn_steps sinkhorn sinkhorn_backward by_res",
    "aggregate": "aggregate aggregate_terms aggregate_backward",
    "mix": "layer_post layer_post_backward",
}
STEPS_BY_NAME = {name: steps for steps, names in STEPS.items() for name in names.split()} | {
    "project.z": "logits",
    "constrain.h_post": "post_gate",
    "constrain.h_res": "residual",
    "head_backward.grad_z": "pre_gate",
}


class Mutant(NamedTuple):
    op: str
    dtype: str
    kind: str
    change: str
    source: str
    steps: tuple  # one of which has the change; none for a helper that they share
    path: str = "True"  # the port runs the changed source only where this holds

    def port(self):
        """A new one each time, since it may have state."""
        changed, honest = build(self.source, self.op), build(SOURCE, self.op)
        return lambda *args: (changed if eval(self.path, _sizes(args)) else honest)(*args)


def _sizes(args):
    widest = max((a for a in args if a.ndim == 3), key=lambda a: a.shape[2])
    return {"tokens": len(widest), "width": widest.shape[2]}


def build(source, op, **helpers):
    """`call` holds what a condition in a mutant may look at."""
    call = {"count": 0, "memory": {}}
    namespace = {"spoil": _spoil, "call": call, **helpers}
    exec(source, namespace)

    def port(*args):
        call.update(count=call["count"] + 1, **_sizes(args))
        return namespace[op](*args)

    return port


def _spoil(value, call, when, number, how):
    """Change `value` in the way `how`, in the places that `when` and its `number` choose."""
    if when.startswith("stale"):
        key = value.shape
        earlier, call["memory"][key] = call["memory"].get(key, value), value.copy()
        if when == "stale for ever":
            call["memory"][key] = earlier
        return earlier.copy() + value * (when == "stale sum" and earlier is not value)
    if when == "one buffer":
        buffer = call["memory"].setdefault(value.shape, np.empty_like(value))
        buffer[...] = value
        return buffer
    tokens, width, count = call["tokens"], call["width"], call["count"]
    first = np.arange(len(value)).reshape(-1, *[1] * (value.ndim - 1))
    last = np.arange(value.shape[-1])
    where = {
        "tokens above": lambda: tokens > number,
        "tokens below": lambda: tokens < number,
        "tokens equal": lambda: tokens == number,
        "whole tiles": lambda: tokens % number == 0,
        "ragged tiles": lambda: tokens % number != 0,
        "width above": lambda: width > number,
        "whole tiles of channels": lambda: width % number == 0,
        "rows from": lambda: first >= number,
        "rows after the last tile": lambda: first >= len(value) // number * number,
        "last row of each tile": lambda: first % number == number - 1,
        "columns from": lambda: last >= number,
        "columns after the last tile": lambda: last >= value.shape[-1] // number * number,
        "size above": lambda: np.abs(value) > number,
        "size below": lambda: np.abs(value) < number,
        "value below": lambda: value < -number,
        "calls after": lambda: count > number,
        "every few calls": lambda: count % number == 0,
    }[when]()
    changed = {
        "zero": lambda: 0 * value,
        "negate": lambda: -value,
        "halve": lambda: value / 2,
        "one percent": lambda: value * 1.01,
        "neighbour": lambda: np.roll(value, 1, 0),
        "saturate": lambda: np.sign(value) * number,
    }[how]()
    return np.where(where, changed, value).astype(value.dtype)


def _condition(rng, kind):
    how = rng.choice(["zero", "negate", "halve", "one percent", "neighbour"])
    if kind == "value":
        when = rng.choice(["size above", "size below", "value below"])
        exponents = (-8, 0) if when == "size below" else (-1, 5)
        return when, float(f"{10 ** rng.uniform(*exponents):.2g}"), rng.choice([how, "saturate"])
    if kind == "state":
        whens = [
            "stale",
            "stale for ever",
            "stale sum",
            "one buffer",
            "calls after",
            "every few calls",
        ]
        return rng.choice(whens), rng.randint(2, 30), how
    whens = ["tokens above", "tokens below", "width above", "rows from", "columns from"]
    tiled = ["tokens equal", "whole tiles", "ragged tiles", "whole tiles of channels"]
    tiled += ["rows after the last tile", "last row of each tile", "columns after the last tile"]
    when = rng.choice(whens + tiled)
    is_round = when in tiled or rng.random() < 0.5
    return when, rng.choice(TILES) if is_round else round(2 ** rng.uniform(1, 12)), how


def _change(node, rng, kind, names):
    """What takes the place of `node`, or None if this kind of change does not apply to it."""
    node = copy.deepcopy(node)
    if kind == "operator" and isinstance(node, ast.BinOp):
        if rng.random() < 0.3:
            return rng.choice([node.left, node.right])
        node.op = rng.choice(
            [o for o in (ast.Add, ast.Sub, ast.Mult, ast.Div) if o is not type(node.op)]
        )()
        return node
    if kind == "operator" and isinstance(node, ast.Attribute):
        others = {"sum": "mean", "mean": "sum", "max": "min", "sqrt": "abs", "exp": "exp2"}
        if node.attr in ("T", "mT"):
            return node.value
        return ast.Attribute(node.value, others[node.attr]) if node.attr in others else None
    if kind == "constant" and isinstance(node, ast.Name) and node.id.endswith("EPS"):
        return ast.Constant(rng.choice([0, 1e-12, 1e-8, 1e-7, 1e-5, 1e-4, -1e-6]))
    if kind == "constant" and isinstance(node, ast.Constant) and type(node.value) is int:
        return ast.Constant(rng.choice([node.value + k for k in (-1, 1, 2, 0.001, 0.01)]))
    if (
        kind == "axis"
        and isinstance(node, ast.Call)
        and getattr(node.func, "attr", "") in ("sum", "max", "mean")
    ):
        node.args[0] = ast.Constant(rng.choice([0, 1, -1, -2, None]))
        return node
    if kind == "index" and isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        forms = [
            "{}[..., ::-1]",
            "np.roll({}, 1, -1)",
            "np.roll({}, 1, 0)",
            "{}.mT",
            "np.roll({}, 1, 1)",
        ]
        forms += ["0 * {0} + {0}[:1]", "0 * {0} + {0}[..., :1]", rng.choice(names)]
        return (
            ast.parse(rng.choice(forms).format(node.id)).body[0].value if node.id in names else None
        )
    is_site = isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name)
    if kind in ("size", "value", "state") and is_site:
        arguments = [node.value, ast.Name("call"), *map(ast.Constant, _condition(rng, kind))]
        node.value = ast.Call(ast.Name("spoil"), arguments, [])
        return node
    return None


def _reached(tree, op):
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    reached = [op]
    for name in reached:
        used = (node.id for node in ast.walk(functions[name]) if isinstance(node, ast.Name))
        reached += [
            other for other in dict.fromkeys(used) if other in functions and other not in reached
        ]
    return [functions[name] for name in reached]


def _steps_of(function, node):
    line = next((line for line in function.body if node in ast.walk(line)), None)
    target = getattr(line, "targets", [None])[0]
    name = getattr(target, "id", "")
    keys = function.name, f"{function.name}.{name}", name
    return tuple(next((STEPS_BY_NAME[key] for key in keys if key in STEPS_BY_NAME), "").split())


def _mutate(rng, op, kind):
    tree = ast.parse(SOURCE)
    function = rng.choice(_reached(tree, op))
    assigned = (
        n.id for n in ast.walk(function) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)
    )
    names = sorted({*assigned, *(argument.arg for argument in function.args.args)})
    nodes = list(ast.walk(function))
    rng.shuffle(nodes)
    for old in nodes:
        if (new := _change(old, rng, kind, names)) is not None:
            replace = type("Replace", (ast.NodeTransformer,), {})()
            replace.visit = lambda node, old=old, new=new, go=replace: (
                new if node is old else go.generic_visit(node)
            )
            change = f"{function.name}: {ast.unparse(old)} -> {ast.unparse(new)}"
            steps = _steps_of(function, old)
            return change, ast.unparse(replace.visit(tree)), steps
    return "", SOURCE, ()


def _inputs(op, tokens, width, seed):
    """Unlike the verifier's cases, each token has magnitudes of its own."""
    rng = np.random.default_rng(seed)
    m = 4 if op.startswith("head") else 24

    def draw(shape, low, high):
        return (rng.standard_normal(shape[::-1]) * 10 ** rng.uniform(low, high, shape[0])).T

    makers = {
        "x": lambda: draw((tokens, 4, width), -6, 5),
        "y": lambda: draw((tokens, width), -6, 5),
        "h_pre": lambda: np.abs(draw((tokens, 4), -8, 0)),
        "h_post": lambda: np.abs(draw((tokens, 4), -8, 0)),
        "h_res": lambda: draw((tokens, 4, 4), -1, 1.2),
        "weight": lambda: draw((m, 4 * width), -1, 0.5) / np.sqrt(4 * width),
        "bias": lambda: draw((m,), -1, 1.1),
        "scale": lambda: draw((m // 8 or 1,), -1, 0.3),
        "grad_x": lambda: draw((tokens, 4, width), -9, 6),
        "grad_u": lambda: draw((tokens, width), -9, 6),
        "grad_post": lambda: draw((tokens, 4), -9, 6),
        "grad_res": lambda: draw((tokens, 4, 4), -9, 6),
    }
    return [np.ascontiguousarray(makers[name]()) for name in INPUTS[op].split()]


def _results(port, op, sizes):
    """All calls are made before any result is read."""
    with np.errstate(all="ignore"):
        results = [port(*_inputs(op, *size, seed)) for seed, size in sizes]
    return [
        array for result in results for array in (result if isinstance(result, tuple) else [result])
    ]


def _differ(op, source, sizes):
    mutated, honest = (_results(build(text, op), op, sizes) for text in (source, SOURCE))
    for got, want in zip(mutated, honest, strict=True):
        if got.shape != want.shape:
            raise ValueError("a wrong shape")
        others = tuple(range(1, want.ndim)) or None
        if not (np.abs(got - want) <= VISIBLE * np.abs(want).max(others, keepdims=True)).all():
            return True
    return False


def _is_a_fault(op, source):
    """Not one that raises, which any test would catch, nor one that changes nothing that shows."""
    if "itemsize == 8 " not in source:  # a change to the float64 path alone, which is not checked
        return False
    counts = [1, 3, 100, *TILES, 4500]
    small = [(48, 24)] * 32
    large = [(tokens, 6) for tokens in counts] + [(5, width) for width in (100, *TILES, 5000, 7168)]
    try:
        return any(_differ(op, source, [*enumerate(sizes)]) for sizes in (small[:2], small, large))
    except Exception:
        return False


def mutant(seed, kinds=(*FORMULA_CHANGES, "size", "value", "state")):
    """The same seed gives the same mutant. Ops, types and kinds of change come up evenly."""
    rng = random.Random(seed)
    dtype = rng.choice(["float32", "bfloat16"])
    while True:
        op, kind = rng.choice(list(INPUTS)), rng.choice(kinds)
        for _ in range(8):
            change, source, steps = _mutate(rng, op, kind)
            if change and _is_a_fault(op, source):
                return Mutant(op, dtype, kind, change, source, steps)


def path_mutant(seed):
    """A changed formula that runs on one code path only."""
    found = mutant(seed, FORMULA_CHANGES)
    paths = [path for path in PATHS if "x" in INPUTS[found.op].split() or "width" not in path]
    random.Random(f"path {seed}").shuffle(paths)
    # On one token, for example, taking a neighbour's value changes nothing.
    path = next(path for path in paths if _shows_on(found, path))
    return found._replace(path=path, change=f"{found.change}, where {path}")


def _shows_on(found, path):
    sizes = [{"tokens": tokens, "width": 24} for tokens in (1, 8, 48)]
    counts = [size["tokens"] for size in sizes if eval(path, size)] or [48]
    return _differ(found.op, found.source, [(seed, (counts[-1], 24)) for seed in range(8)])
