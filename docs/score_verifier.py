"""Score the verifier on seeded mutants of an honest port, or on honest variations of it.

    python docs/score_verifier.py mutants --first-seed 0 --count 500
    python docs/score_verifier.py variations --first-seed 0 --count 100

Each port that gets a wrong verdict is printed, and then the totals.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # each core runs a port of its own
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from mhc_np import verify
from support.mutants import mutant
from support.variations import variation


def judge_mutant(seed):
    found = mutant(seed)
    report = verify.check(found.op, found.port(), convention="deepseek_v4", dtype=found.dtype)
    names = {fault.name for fault in report.faults}
    outcome = "unknown" if names == {"unknown"} else "named"
    if report.passed or "low_precision" in names:
        outcome = "ESCAPED" if report.passed else "BLAMED ON ROUNDING"
    return outcome, f"{found.op}, {found.dtype}, {found.kind}, {found.change} => {sorted(names)}"


def judge_variation(seed):
    found = variation(seed)
    how = {"convention": found.convention, "dtype": found.dtype, "rounding": found.rounding}
    report = verify.check(found.op, found.port(), **how)
    return "passed" if report.passed else "FALSE ALARM", f"{list(found.changes.values())}\n{report}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ports", choices=["mutants", "variations"])
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--all", action="store_true", help="print the right verdicts too")
    args = parser.parse_args()
    seeds, totals = range(args.first_seed, args.first_seed + args.count), Counter()
    judge = judge_mutant if args.ports == "mutants" else judge_variation
    with ProcessPoolExecutor(args.processes) as pool:
        for seed, (outcome, details) in zip(seeds, pool.map(judge, seeds), strict=True):
            totals[outcome] += 1
            if outcome.isupper() or args.all:
                print(f"{seed} {outcome}: {details}", flush=True)
    print(dict(totals))
