"""Score the verifier on bugs that were written without sight of its list of mistakes.

    python docs/score_verifier.py [NAME ...]

It prints each bug beside its report, so that the names and readings can be judged, and then totals.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each core runs a port of its own
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.scoring import BLIND_BUGS, judge_blind_bug

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=list(BLIND_BUGS), help="of bugs; by default all"
    )
    names, totals = parser.parse_args().names, Counter()
    with ProcessPoolExecutor() as pool:
        for name, (outcome, details) in zip(names, pool.map(judge_blind_bug, names), strict=True):
            totals[outcome] += 1
            print(f"{name}: {outcome}\n{details}\n", flush=True)
    print(dict(totals))
