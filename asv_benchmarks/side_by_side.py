"""Time every public function of mhc_np beside PyTorch and JAX.

    python asv_benchmarks/side_by_side.py --list
    python asv_benchmarks/side_by_side.py 'simplex.* float32'
    python asv_benchmarks/side_by_side.py --page docs/benchmarks.md --plot docs/images/speed.png

Each peer runs several formulations, all of which must agree with mhc_np. Then the fastest ones and
mhc_np take turns, so that a change in the machine's load falls on all alike.
"""

import argparse
import dataclasses
import multiprocessing
import os
import re
import sys
from pathlib import Path

from benchmarks import common
from benchmarks.works import WORKS
from comparison import report

import mhc_np
from mhc_np.files import pictures
from mhc_np.files.writing import write_atomically

# NumPy asks for huge pages by itself. These give them to the peers, and are read at start-up.
HUGE_PAGES = {"THP_MEM_ALLOC_ENABLE": "1", "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for works")
    parser.add_argument("--list", action="store_true", help="only name the works")
    parser.add_argument("--shape", help="time them at this shape instead, such as 700x3x1000")
    parser.add_argument("--rounds", type=int, default=11, help="turns of each side")
    parser.add_argument("--compile", action="store_true", help="add torch.compile, which is slow")
    parser.add_argument("--page", type=Path, help="replace the table in this Markdown file")
    parser.add_argument("--plot", type=Path, help="draw the leads in this file")
    args = parser.parse_args()
    works = [work for name, work in WORKS.items() if re.search(args.pattern, name)]
    if not works:
        parser.error(f"no work matches {args.pattern!r}; --list names them")
    if args.page and (args.pattern or args.shape):
        parser.error("--page needs all the works, at their own shapes")
    if args.page:  # so that a mistake shows now, and not at the end
        report.with_table(args.page.read_text("utf-8"), {})
    if args.plot:
        pictures.check_can_draw(args.plot)
    if args.shape:
        shape = tuple(map(int, args.shape.split("x")))
        works = [dataclasses.replace(work, shape=shape) for work in works]
    if args.list:
        print("\n".join(work.name for work in works))
        return 0
    os.environ.update(HUGE_PAGES)
    if hasattr(os, "sched_setaffinity"):  # JAX takes every core that it can see
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: common.THREADS])
    process = multiprocessing.get_context("spawn").Process(target=run, args=(works, args))
    process.start()
    process.join()
    return process.exitcode


def run(works, args):
    import torch
    from comparison import peers, racing

    mhc_np.set_num_threads(common.THREADS)
    torch.set_num_threads(common.THREADS)
    libraries, results = [peers.TORCH, peers.JAX], {}
    if args.compile:
        libraries.append(peers.COMPILED)
    for work in works:
        if args.compile:
            torch.compiler.reset()  # or it would stop compiling after a few shapes
        try:
            results[work] = racing.race(work, libraries, args.rounds)
        except racing.Disagreement as error:
            print(f"{work.name}: not timed. {error}", flush=True)
            continue
        for pass_, outcome in results[work].items():
            print(report.line(work, pass_, outcome), flush=True)
    if args.page:
        page = report.with_table(args.page.read_text("utf-8"), results)
        write_atomically(args.page, page.encode())
    if args.plot:
        report.draw(results, args.plot)
    sys.exit(len(results) < len(works))


if __name__ == "__main__":
    sys.exit(main())
