"""Mistakes in the mixing."""

from mhc_np.verify.diagnose.mistakes.register import each, has, mistake, takes
from mhc_np.verify.report import in_words
from mhc_np.verify.spec import steps
from mhc_np.verify.spec.variant import Variant


@mistake("pre_lag", takes("previous_pre"), choices=each(pre_lag=[False]))
def _pre_lag(found: Variant, intended: Variant) -> str:
    return "u is aggregated with the layer's own h_pre; the convention uses previous_pre"


def _mixes_streams(variant: Variant) -> bool:
    return variant.op.has(steps.MIX) and variant.convention.residual != "identity"


@mistake("transposed", _mixes_streams, choices=each(transpose=(False, True)))
def _transposed(found: Variant, intended: Variant) -> str:
    words = {True: "the transpose of h_res", False: "h_res itself"}
    used, right = words[found.convention.transpose], words[intended.convention.transpose]
    return f"the streams are mixed by {used}; the convention uses {right}"


@mistake("wiring", _mixes_streams, choices=each(skips_mixing=[True]))
def _skips_mixing(found: Variant, intended: Variant) -> str:
    return "the streams are passed on as they are, and h_res is not applied"


@mistake(
    "wiring",
    has(steps.SEAM),
    choices=each(
        reads_old_streams=[
            ("squares", "dots", "u"),
            ("squares", "dots"),
            ("u",),
            ("dots",),
            ("squares",),
        ]
    ),
)
def _reads_old_streams(found: Variant, intended: Variant) -> str:
    names = {"squares": "the norm", "dots": "the projection", "u": "u"}
    readers = in_words([names[reader] for reader in found.reads_old_streams])
    return f"the second half reads the old streams x, and not x_next, for {readers}"
