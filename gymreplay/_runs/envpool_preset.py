"""`preset: envpool`: checks a config's id and arguments with EnvPool, and makes the pool."""

import reprlib
from difflib import get_close_matches

from gymreplay._config.config import Config
from gymreplay._config.scalars import convert, expected_non_text
from gymreplay._config.source_locations import Places, suggest
from gymreplay._optional import require
from gymreplay._runs.callables import Arguments
from gymreplay.wrappers._envpool import SeedablePool

# The arguments that envpool.make takes besides an env's own, each with a value of its type.
_MAKE_ARGUMENTS: Arguments = {
    "from_pixels": False,
    "render_mode": "",
    **dict.fromkeys(("render_env_id", "render_width", "render_height", "render_camera_id"), 0),
}


def make_pool(config: Config) -> SeedablePool:
    settings, places = config.settings.env, config.places
    with places.blame("env"):
        envpool = require("envpool", "envpool")
        if settings.id not in (ids := envpool.list_all_envs()):
            nearest = get_close_matches(settings.id.rpartition("/")[2], ids, n=1)
            hint = f"did you mean {nearest[0]}?" if nearest else "see envpool.list_all_envs()"
            raise places.error(("env", "id"), f"is not one of EnvPool's ids; {hint}")
        defaults = envpool.make_spec(settings.id).config._asdict() | _MAKE_ARGUMENTS
        kwargs = {
            name: _read_argument(name, value, defaults, places)
            for name, value in settings.kwargs.items()
        }
        return SeedablePool(settings.id, settings.num_envs, config.settings.run.seed, kwargs)


def _read_argument(name: str, written: object, defaults: Arguments, places: Places) -> object:
    """EnvPool's own error for a wrong type does not say which argument has it."""
    path = ("env", "kwargs", name)
    if name not in defaults:
        raise places.error(path, f"is not an argument of this env; {suggest(name, defaults)}")
    kind = type(defaults[name])
    if kind not in (bool, int, float):
        return written
    value = convert(written, kind)
    if type(value) not in (kind, int if kind is float else kind):
        raise places.error(path, f"must be {expected_non_text(kind)}, not {reprlib.repr(written)}")
    return value
