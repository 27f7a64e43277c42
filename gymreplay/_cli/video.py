"""`gymreplay video`: episodes as a file that a browser plays."""

from typing import Annotated

import typer

from gymreplay._cli.terminal import say
from gymreplay._errors import counted


def video(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A dataset's folder or URI.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="A new .mp4, .webm or .gif.")
    ],
    episode: Annotated[
        int | None,
        typer.Option(metavar="N", help="From 0; -1 is the last. By default, the best one."),
    ] = None,
    best: Annotated[
        int | None, typer.Option(metavar="K", help="The K highest returns, one after another.")
    ] = None,
    overlay: Annotated[
        bool, typer.Option("--overlay", help="Show the step, action and reward.")
    ] = False,
    fps: Annotated[
        float | None, typer.Option(metavar="RATE", help="Steps a second. By default, the env's.")
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which image of a Dict observation.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write episodes as an MP4, WebM or GIF file, at the env's own speed."""
    from gymreplay._cli.progress import progress_report
    from gymreplay._viewer.video import write_video
    from gymreplay.formats._files import as_path

    target = as_path(output)
    film = write_video(
        path,
        target,
        episode=episode,
        best=best,
        overlay=overlay,
        fps=fps,
        key=key,
        force=force,
        progress=lambda steps: progress_report(steps, "steps"),
    )
    for number, steps, score in film.episodes:
        say(f"Episode {number}: {counted(steps, 'step')}, return {score:g}.")
    width, height = film.size
    say(f"Wrote {target}: {width}x{height}, {film.seconds:,.2f} s at {film.fps:g} steps a second.")
    for remark in film.remarks:
        say(remark)
