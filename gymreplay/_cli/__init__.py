"""The `gymreplay` command. Each command imports the library only once it runs."""

import sys
from typing import Annotated

import typer

from gymreplay import __version__
from gymreplay._cli.configs import configs, init, schema
from gymreplay._cli.convert import convert
from gymreplay._cli.filter import filter_episodes
from gymreplay._cli.info import info
from gymreplay._cli.record import record
from gymreplay._cli.terminal import complain
from gymreplay._cli.verify import verify
from gymreplay._cli.view import video, view
from gymreplay._errors import GymReplayError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (init, configs, schema, record, info, view, video, verify, convert):
    app.command()(command)
app.command("filter")(filter_episodes)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"gymreplay {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Record Gymnasium environments into replay datasets, and inspect them."""


def main() -> None:
    """Exit with 0 on success, 2 for the user's mistake and 1 otherwise."""
    try:
        app(prog_name="gymreplay")
    except GymReplayError as error:
        complain(f"error: {error}")
        sys.exit(2)
