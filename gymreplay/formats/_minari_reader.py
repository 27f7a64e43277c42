"""Reading Minari datasets: whole episodes, with their spaces, infos and seeds."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._errors import DatasetError
from gymreplay._store.layout import Tree
from gymreplay._store.rows import EXTRAS, OBS_EXTRAS, RESETS, Array, Loose, objects
from gymreplay._store.transfer import chunk_rows
from gymreplay._store.values import cast_exactly, fit, plain
from gymreplay.formats import _minari_files as files
from gymreplay.formats import _table
from gymreplay.formats._files import Location, reading
from gymreplay.formats._filling import ORIGIN, Filler, Steps, filling
from gymreplay.formats._infos import Info, as_text, read_infos
from gymreplay.formats._notes import note

_CARRIED = (
    *("env_spec", "eval_env_spec", "algorithm_name", "code_permalink", "description"),
    *("author", "author_email", "requirements", "ref_min_score", "ref_max_score"),
)


def from_minari(source: Location, **buffer_arguments: Any) -> ReplayBuffer:
    """Read a Minari dataset, from its folder or by the id of a local one. Nothing is downloaded.

    Infos with T+1 entries become extras of observations, and those with T extras of steps. The env
    that the dataset names is never made.
    """
    folder = files.data_folder(source)
    if folder is None:
        raise DatasetError(
            f"{source} is neither a Minari dataset's folder nor an id under "
            f"{files.datasets_root()}; check it, or fetch it first with `minari download`"
        )
    with reading(folder, "minari"):
        metadata = files.read_metadata(folder)
        layout = files.read_layout(metadata)
        carried = {key: metadata[key] for key in _CARRIED if key in metadata}
        origin = {"format": "minari", "name": metadata.get("dataset_id"), "metadata": carried}
        plain(str(folder / files.METADATA), origin)  # Refuses what nests too deep to be saved.
        notes: dict[str, None] = {}  # Each once, however many episodes it is true of.
        with (
            filling(buffer_arguments, layout, (), {ORIGIN: origin}) as filler,
            contextlib.closing(files.episodes(folder, metadata)) as episodes,
        ):
            for episode in episodes:
                _add_episode(filler, episode, metadata.get(files.STEP_INFOS, ()), notes)
    for message in notes:
        note(message)
    return filler.buffer


def _add_episode(
    filler: Filler, episode: files.Episode, step_infos: Any, notes: dict[str, None]
) -> None:
    columns, layout = episode.columns, filler.layout
    length = _table.row_count(columns, "rewards")
    if not length:
        return
    reward = _table.numbers(_table.take_scalars(columns, "rewards", length))
    terminated = _table.take_flags(columns, "terminations", length)
    truncated = _table.take_flags(columns, "truncations", length)
    if not (terminated[-1] or truncated[-1]):
        notes["an episode that ends with neither flag is read as truncated"] = None
        truncated[-1] = True
    first = np.roll(terminated | truncated, 1)
    if first[1:].any():
        notes["an episode that goes on after a termination or truncation is split there"] = None
    of_steps, of_obs = _infos(columns, length, step_infos, notes)
    seed = None if episode.seed is None or episode.seed == "None" else int(episode.seed)
    resets = [{"seed": seed, "options": plain(RESETS, episode.options) or None}]
    for start in range(0, length, chunk_rows(layout)):
        stop = min(start + chunk_rows(layout), length)
        rows = np.arange(start, stop)
        obs = _leaves(layout.obs, columns, "observations", start, stop + 1, length + 1, notes)
        before = {name: info.at(rows) for name, info in of_obs.items()}
        after = {name: info.at(rows + 1) for name, info in of_obs.items()}
        after |= {name: info.at(rows + skip) for name, (info, skip) in of_steps.items()}
        if start == 0 and (seed is not None or episode.options):
            before[RESETS] = Loose(rows[:1], objects([resets]))
        steps = Steps(
            obs=[leaf[:-1] for leaf in obs],
            action=_leaves(layout.action, columns, "actions", start, stop, length, notes),
            reward=reward[rows],
            next_obs=[leaf[1:] for leaf in obs],
            terminated=terminated[rows],
            truncated=truncated[rows],
            step=np.zeros_like(rows),  # Only that of an episode's first step is used.
            first=first[rows],
            follows=~first[rows],
            before=before,
            after=after,
        )
        filler.append(steps)


def _infos(
    columns: Mapping[str, Any], length: int, step_infos: Any, notes: dict[str, None]
) -> tuple[dict[str, tuple[Info, int]], dict[str, Info]]:
    """Those of steps, each with how many entries to skip, and those of observations."""
    named = {path[len("infos/") :]: columns[path] for path in columns if path.startswith("infos/")}
    infos, unusable = read_infos(named)
    of_steps, of_obs = {}, {}
    for name, info in infos.items():
        spare = info.values.shape[0] - length
        if spare == 0 or (spare == 1 and name in step_infos):
            of_steps[EXTRAS + name] = info, spare
        elif spare == 1:
            of_obs[OBS_EXTRAS + name] = info
        else:
            unusable.add(name)
    for name in sorted(unusable):
        notes[f"dropped the info {name}: it is not numbers or text for each step"] = None
    return of_steps, of_obs


def _leaves(
    tree: Tree,
    columns: Mapping[str, Any],
    root: str,
    start: int,
    stop: int,
    count: int,
    notes: dict[str, None],
) -> list[Array]:
    leaves = []
    for leaf in tree.leaves:
        column = columns["/".join([root, *map(str, leaf.path)])]
        if column.shape[0] != count:
            raise ValueError(f"an episode has {column.shape[0]} {root} where it needs {count}")
        values = column[start:stop]
        if not leaf.fixed:
            values = [as_text(text) for text in values]
        elif files.is_jpeg(leaf, column):
            notes["the source's images are JPEG, so they are not quite what the agent saw"] = None
            values = files.decode_jpeg(leaf, values)
        else:
            values = values.reshape(stop - start, *leaf.shape)  # Arrow's rows are flat.
        leaves.append(fit(leaf, values, stop - start))
        if leaf.dtype.kind == "f" and cast_exactly(values, leaf.dtype) is None:
            rounded = f"{root} are {values.dtype}, and were rounded to their space's {leaf.dtype}"
            notes[f"{rounded}; give observation_space and action_space to keep them"] = None
    return leaves
