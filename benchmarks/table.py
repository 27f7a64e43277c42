"""Runs one workload and prints its lines of the table."""

import importlib

from benchmarks.timing import Result


def line(result: Result) -> str:
    verdict = {True: "met", False: "**missed**", None: ""}[result.met]
    times = ", ".join(f"{name} {time:,.1f}" for name, time in result.microseconds.items())
    return f"| {result.work} | {result.measured} | {result.target} | {verdict} | {times} |"


def run(workload: str) -> list[Result]:
    results = []
    for result in importlib.import_module(f"benchmarks.{workload}").run():
        print(line(result), flush=True)
        results.append(result)
    return results
