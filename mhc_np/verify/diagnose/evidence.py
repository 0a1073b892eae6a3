"""What is known when a cause is looked for, and what finding one gives."""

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
    """`variant` is the nearest to the port so far. There are no `experiments` on files."""

    variant: Variant
    observations: Sequence[Observation]
    failures: Sequence[Failure]  # those that are still to be explained, in the order of outputs
    experiments: Experiments | None = None
    explained: Mapping[Observation, Array] = {}  # rows whose errors a fault already accounts for

    def failures_under(
        self, variant: Variant, observations: Iterable[Observation]
    ) -> list[Failure]:
        nothing = np.zeros((), bool)
        return remaining(
            [
                f.outside(f.entries_of(self.explained.get(f.observation, nothing)))
                for f in failures_of(variant, list(observations))
            ]
        )


class Finding(NamedTuple):
    faults: list[Fault]
    rest: Evidence  # with the failures that they leave
    notes: Sequence[str] = ()


def explaining_all(evidence: Evidence, fault: Fault) -> Finding:
    return Finding([fault], evidence._replace(failures=[]))
