"""`gymreplay info`: what a dataset holds, without loading its observations."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from gymreplay._cli.terminal import say, table


def info(
    path: Annotated[Path, typer.Argument(metavar="PATH", help="A dataset's folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a dataset's statistics, spaces, size on disk and provenance."""
    summary = _summarise(path.expanduser())
    if as_json:
        print(json.dumps(_finite(summary), indent=2))
        return
    from rich.filesize import decimal

    provenance = summary.pop("provenance")
    size = summary["size_on_disk"]
    summary["size_on_disk"] = decimal(size)
    if summary["steps"]:
        summary["size_on_disk"] += f" ({size / summary['steps']:,.1f} bytes a step)"
    summary["transforms"] = ", ".join(summary["transforms"]) or None
    table([(name, _readable(value)) for name, value in summary.items()])
    if provenance:
        say("provenance")
        table(list(_flatten(provenance)), indent="  ")


def _summarise(path: Path) -> dict[str, Any]:
    from gymreplay._datasets import Dataset

    dataset = Dataset(path)
    stored = seen = action = None
    if dataset.layout is not None:
        stored = seen = dataset.layout.obs.space
        action = dataset.layout.action.space
        for transform in dataset.found:
            seen = transform.space(seen)
    spaces = {"observation_space": seen, "stored_observation_space": stored, "action_space": action}
    return {
        "path": str(path),
        "format_version": dataset.format_version,
        **dataset.stats(),
        "size_on_disk": dataset.size_on_disk,
        **{name: None if space is None else _one_line(space) for name, space in spaces.items()},
        "transforms": [repr(transform) for transform in dataset.found],
        "provenance": dataset.provenance,
    }


def _one_line(space: object) -> str:
    return " ".join(repr(space).split())


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(inner) for inner in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _readable(value: object) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, float):
        return f"{value:,.6g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def _flatten(provenance: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """A line for each part of the config and of each source, and one for any other entry."""
    for name, value in provenance.items():
        if name == "config" and isinstance(value, Mapping):
            entries = {f"config.{key}": inner for key, inner in value.items()}
        elif name == "sources" and isinstance(value, list):
            entries = {
                f"sources.{index}.{key}": inner
                for index, source in enumerate(value)
                for key, inner in source.items()
            }
        else:
            entries = {name: value}
        for key, inner in entries.items():
            yield key, inner if isinstance(inner, str) else json.dumps(inner, ensure_ascii=False)
