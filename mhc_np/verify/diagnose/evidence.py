"""What a finder is given, `Evidence`, and what it returns, a `Finding`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mhc_np.arrays import Array
from mhc_np.verify.diagnose.experiments import Experiments
from mhc_np.verify.judge.observation import Failure, Observation, failures_of, remaining
from mhc_np.verify.report import Fault
from mhc_np.verify.spec.variant import Variant

# An error this many times its bound is gross. A smaller one can come and go by chance.
GROSS = 20


class Evidence(NamedTuple):
    """The state of a diagnosis: all observations, and the failures still to be explained.

    `variant` is the nearest to the port so far. `experiments` is None if the port cannot be called,
    as with files.
    """

    variant: Variant
    observations: Sequence[Observation]
    failures: Sequence[Failure]  # those that are still to be explained, in the order of outputs
    experiments: Experiments | None = None
    explained: Mapping[Observation, Array] = {}  # rows whose errors a fault already accounts for

    def explain(self, rows: Mapping[Observation, Array]) -> "Evidence":
        """The evidence with those rows explained, beside the ones that already are."""
        both = {o: mask | self.explained.get(o, False) for o, mask in rows.items()}
        return self._replace(explained={**self.explained, **both})

    def failures_under(
        self, variant: Variant, observations: Iterable[Observation]
    ) -> list[Failure]:
        """The observations' failures under another variant, without the rows already explained."""
        nothing = np.zeros((), bool)
        return remaining(
            [
                f.outside(f.entries_of(self.explained.get(f.observation, nothing)))
                for f in failures_of(variant, list(observations))
            ]
        )


class Finding(NamedTuple):
    """The faults that a finder has found, and the evidence that is left for the next."""

    faults: list[Fault]
    rest: Evidence  # with the failures that they leave
    notes: Sequence[str] = ()


def explaining_all(evidence: Evidence, fault: Fault) -> Finding:
    """A finding in which this one fault accounts for all the failures."""
    return Finding([fault], evidence._replace(failures=[]))
