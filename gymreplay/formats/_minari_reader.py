"""Reading Minari datasets: whole episodes, with their spaces, infos and seeds."""

import contextlib
import itertools
from typing import Any

from gymreplay._buffer.buffer import ReplayBuffer
from gymreplay._errors import DatasetError
from gymreplay._store.values import plain
from gymreplay.formats import _minari_files as files
from gymreplay.formats._files import Location, reading
from gymreplay.formats._importer import ORIGIN, filling
from gymreplay.formats._minari_episodes import EpisodeReader, usual_infos
from gymreplay.formats._notes import listed, note, note_count

_VOTERS = 3  # Enough episodes to outvote an odd one on the form of each info.
_CARRIED = (
    *("env_spec", "eval_env_spec", "algorithm_name", "code_permalink", "description"),
    *("author", "author_email", "requirements", "ref_min_score", "ref_max_score"),
)


def from_minari(source: Location, **buffer_arguments: Any) -> ReplayBuffer:
    """Read a Minari dataset, from its folder or by the id of a local one. Nothing is downloaded.

    Infos with T+1 entries become extras of observations, and those with T extras of steps. The env
    that the dataset names is never made. What is odd in an episode is left out, with a warning.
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
        missing = total = metadata["total_episodes"]
        with contextlib.closing(files.episodes(folder, metadata)) as episodes:
            step_infos = metadata.get(files.STEP_INFOS, ())
            forms = usual_infos(itertools.islice(episodes, _VOTERS), layout, step_infos)
        with (
            filling(buffer_arguments, layout, (), {ORIGIN: origin}) as importer,
            contextlib.closing(files.episodes(folder, metadata)) as episodes,
        ):
            reader = EpisodeReader(importer, step_infos, forms)
            for episode in episodes:
                reader.add(episode)
                missing -= 1
            if 2 * missing > total:
                raise ValueError(f"it lacks {missing:,} of its {total:,} episodes; copy it again")
            if total and not importer.buffer.stats.total_steps:
                raise reader.first_fault or ValueError(f"none of its {total:,} episodes has a step")
    note_count(missing, "episode", "the files lack {} of those that the metadata counts")
    for message, numbers in reader.notes.items():
        note(f"{message} (episode{'s' * (len(numbers) > 1)} {listed(numbers)})")
    return importer.buffer
