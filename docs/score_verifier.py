"""Score the verifier on seeded mutants of an honest port, or on honest variations of it.

    python docs/score_verifier.py mutants --first-seed 0 --count 100
    python docs/score_verifier.py paths --first-seed 0 --count 100
    python docs/score_verifier.py variations --first-seed 0 --count 100
    python docs/score_verifier.py kernels --first-seed 0 --count 100

The seed chooses both the port and the verifier's cases. Each port that gets a wrong verdict is
printed, and then the totals.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each core runs a port of its own
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.scoring import JUDGES

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", choices=JUDGES)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--all", action="store_true", help="print the right verdicts too")
    args = parser.parse_args()
    seeds, totals = range(args.first_seed, args.first_seed + args.count), Counter()
    with ProcessPoolExecutor(args.processes) as pool:
        for seed, (outcome, details) in zip(
            seeds, pool.map(JUDGES[args.ports], seeds), strict=True
        ):
            totals[outcome] += 1
            if outcome.isupper() or args.all:
                print(f"{seed} {outcome}: {details}", flush=True)
    print(dict(totals))
