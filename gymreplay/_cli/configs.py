"""`gymreplay configs`: the configs that ship with the package."""

from pathlib import Path
from typing import Annotated

import typer

from gymreplay._cli.terminal import say, table
from gymreplay._errors import ConfigError


def configs(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The config to print.")] = None,
) -> None:
    """List the shipped configs, or print one to copy."""
    from gymreplay._config.config import shipped_configs
    from gymreplay._config.source_locations import suggest

    shipped = shipped_configs()
    if name is None:
        table([("NAME", "ENV", "KIND", "DESCRIPTION"), *map(_row, shipped.values())])
        say()
        say("Run one with `gymreplay record NAME`; print it with `gymreplay configs NAME`.")
        return
    path = shipped.get(name.removesuffix(".yaml"))
    if path is None:
        raise ConfigError(f"{name} is not a shipped config; {suggest(name, shipped)}")
    print(path.read_text(encoding="utf-8"), end="")


def _row(path: Path) -> tuple[str, str, str, str]:
    """A shipped config's first line is a comment that describes it."""
    from gymreplay._config.config import read_config

    settings = read_config(path).settings
    manifest = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return path.stem, settings.env.id, settings.buffer.kind, manifest
