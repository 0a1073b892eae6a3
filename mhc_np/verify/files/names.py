"""Finding an op's tensors among the names under which people save them."""

from collections.abc import Collection, Mapping

from mhc_np.verify.spec.operations import EXTRA_INPUTS, Operation

_ALIASES = {
    "x": "hidden_states hidden_streams streams residual",
    "y": "f_out sublayer_output",
    "weight": "fn hc_fn phi",
    "bias": "base hc_base",
    "scale": "hc_scale alpha",
    "h_pre": "pre pre_mix",
    "h_post": "post post_mix",
    "h_res": "comb comb_mix res res_mix",
    "u": "layer_input collapsed",
    "x_next": "new_residual",
    "logits": "z",
    "previous_pre": "prev_pre",
    "dots": "gemm_out_mul",
    "squares": "sqrsum gemm_out_sqrsum",
}
_ONLY_OUTPUT = "out output"  # further aliases, if the op has just one output
MOST_NAMES_SHOWN = 12  # in an error


def match_names(
    op: Operation, wanted: Collection[str], stored: Collection[str], mapping: Mapping[str, str]
) -> dict[str, str]:
    """Map each wanted name to the one under which it is stored, and leave out those not found.

    The user's `mapping` comes first. Otherwise the name itself or an alias matches, in upper or
    lower case.
    """
    free = [name for name in stored if name not in mapping.values()]
    found = {}
    for name in wanted:
        if name in mapping:
            if mapping[name] not in stored:
                raise ValueError(
                    f"{name} is mapped to {mapping[name]}, which is not among: {_some(stored)}"
                )
            found[name] = mapping[name]
            continue
        prefix = "grad_" if name.startswith("grad_") else ""
        base = name.removeprefix(prefix)
        words = f"{base} {_ALIASES.get(base, '')}"
        words += f" {_ONLY_OUTPUT}" if (base,) == op.forward_outputs else ""
        candidates = [s for s in free if s.lower() in {prefix + word for word in words.split()}]
        if len(candidates) > 1:
            raise ValueError(
                f"{' and '.join(candidates)} could each be {name}; map {name} to one of them"
            )
        found.update({name: candidates[0]} if candidates else {})
    return found


def require(
    op: Operation, found: Collection[str], stored: Collection[str], needed: Collection[str] = ()
) -> None:
    """Raise unless all the `needed` tensors were found. By default those are the op's inputs."""
    if missing := [name for name in needed or op.inputs if name not in found]:
        raise ValueError(
            f"{op.name} needs {', '.join(missing)}, which is not among: {_some(stored)}; "
            "map it to the name that it has"
        )


def refuse_undeclared_inputs(op: Operation, stored: Collection[str]) -> None:
    """Raise if there is a tensor, such as y_bias, whose option was not given.

    The port may well have used it, and would be judged without it.
    """
    for option in set(op.options) - set(op.own_options):
        name, _ = EXTRA_INPUTS.get(option, (option, None))
        if name in stored and name not in op.inputs:
            raise ValueError(f"there is a tensor {name}: give the option {option}, or leave it out")


def _some(names: Collection[str]) -> str:
    return (
        ", ".join(sorted(names)[:MOST_NAMES_SHOWN])
        + (", ..." if len(names) > MOST_NAMES_SHOWN else "")
        or "nothing"
    )
