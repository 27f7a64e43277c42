"""cd tests && python -m breadth [TEXT ...]

Sweeps the envs whose id or group contains one of the texts, or all of them, and prints Markdown.
The exit status is 1 if gymreplay was at fault anywhere.
"""

import argparse
import sys
import warnings
from collections import defaultdict
from contextlib import redirect_stdout

from breadth.catalogue import cases
from breadth.sweep import MODES, sweep

_COUNTS = ("steps", "terminations", "truncations")


def main(arguments=None):
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("texts", nargs="*", default=[""], metavar="TEXT")
    texts = parser.parse_args(arguments).texts
    chosen = [case for case in cases() if any(t in case.id or t in case.group for t in texts)]
    if not chosen:
        parser.error(f"no id or group contains any of {texts}")
    outcomes = {}
    for case in chosen:
        print(case.id, file=sys.stderr)
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")  # Gymnasium warns of each old version
            outcomes[case] = sweep(case)
    _print_exact(outcomes)
    _print_errors("Fails with no recorder", {c.id: o.obstacles for c, o in outcomes.items()})
    _print_errors("FAULT", {c.id: o.faults for c, o in outcomes.items()})
    return int(any(outcome.faults for outcome in outcomes.values()))


def _print_exact(outcomes):
    rows = defaultdict(dict)
    for case, outcome in outcomes.items():
        if outcome.exact:
            rows[case.group, tuple(outcome.exact)][case.id] = outcome
    print("| Group | Ids | Exact in | Steps | Terminations | Truncations |\n" + "|---" * 6 + "|")
    for (group, runs), members in rows.items():
        totals = [f"{sum(getattr(one, name) for one in members.values()):,}" for name in _COUNTS]
        _print_row(group, ", ".join(members), _in_short(runs), *totals)


def _print_errors(title, errors_by_id):
    rows = defaultdict(list)
    for id, errors in errors_by_id.items():
        for error in dict.fromkeys(errors.values()):
            rows[_in_short(run for run in errors if errors[run] == error), error].append(id)
    if rows:
        print(f"\n| {title} | In | Error |\n|---|---|---|")
    for (runs, error), ids in rows.items():
        _print_row(", ".join(ids), runs, error)


def _in_short(runs):
    return ", ".join(runs).replace(", ".join(f"Sync {mode}" for mode in MODES), "Sync")


def _print_row(*cells):
    print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    sys.exit(main())
