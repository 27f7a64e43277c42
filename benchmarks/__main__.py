"""Runs the workloads and prints their table."""

import argparse
import importlib
import os

from benchmarks.timing import Result

WORKLOADS = ("recording", "states", "atari", "chunks", "targets", "scaling")


def line(result: Result) -> str:
    verdict = {True: "met", False: "**missed**", None: ""}[result.met]
    times = ", ".join(f"{name} {time:,.1f}" for name, time in result.microseconds.items())
    return f"| {result.work} | {result.measured} | {result.target} | {verdict} | {times} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # Before torch loads.
    print("| Work | Measured | Target | | Microseconds a call |\n|---|---|---|---|---|")
    for name in arguments.workloads or WORKLOADS:
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(line(result), flush=True)


if __name__ == "__main__":
    main()
