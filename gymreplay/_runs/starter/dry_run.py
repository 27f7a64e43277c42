"""Running a starter config before it is written, so that `record` cannot refuse it at once."""

import dataclasses
import tempfile
import time
from itertools import islice
from pathlib import Path

from gymreplay._config.config import read_config
from gymreplay._config.source_locations import Places
from gymreplay._errors import ConfigError, InvalidInput
from gymreplay._runs.recording import open_recording

_MOST_STEPS = 200
_MOST_SECONDS = 2.0  # after the first step


def try_config(text: str, env_id: str, folder: Path | None) -> None:
    """Records into a temporary dataset, past an episode's end if one comes soon."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "starter.yaml")
        file.write_text(text, encoding="utf-8")
        config = read_config(file)
        settings = config.settings.model_copy(update={"output": str(Path(scratch, "output"))})
        config = dataclasses.replace(config, settings=settings, places=Places(env_id, folder))
        try:
            with open_recording(config) as recording:
                deadline, has_ended = None, False
                for tally in islice(recording.progress, _MOST_STEPS):
                    deadline = deadline or time.monotonic() + _MOST_SECONDS
                    if has_ended or time.monotonic() > deadline:
                        break
                    has_ended = tally.episodes > 0
        except InvalidInput as error:
            raise ConfigError(f"{env_id} cannot be recorded: {error}") from error
