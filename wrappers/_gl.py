"""Choosing an OpenGL back end on which dm_control can render."""

import importlib
import os
import subprocess
import sys
from functools import cache

from gymreplay._errors import InvalidInput, MissingExtra

_RENDERER = "dm_control._render"
_PROBE = "from dm_control import mujoco; mujoco.Physics.from_xml_string('<mujoco/>').render(8, 8)"
_PROBE_SECONDS = 120
_FIXES = {
    "egl": "`apt install libegl1 libgl1-mesa-dri` for EGL",
    "osmesa": "`apt install libosmesa6` for OSMesa",
    "glfw": "a display for GLFW",
}

_driver_is_inherited = False


def _note_fork() -> None:
    global _driver_is_inherited
    _driver_is_inherited = _RENDERER in sys.modules


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def refuse_inherited_driver() -> None:
    """A forked process has the parent's GL driver but not its threads, and would hang."""
    if _driver_is_inherited:
        raise InvalidInput(
            "dm_control cannot render in a forked process. Use make_dmc(..., num_envs=n, "
            'vectorization_mode="async"), or pass context="spawn" to AsyncVectorEnv'
        )


def choose_backend(*, needed: bool) -> None:
    """Sets MUJOCO_GL to a back end that works, unless the user has chosen one.

    dm_control fixes its back end at import, so one is chosen even where it is not `needed`
    yet: a later env of this process may want pixels.
    """
    if sys.platform != "linux" or _driver_is_inherited:
        return
    requested = os.environ.get("MUJOCO_GL")
    if not needed and (requested or _RENDERER in sys.modules):
        return
    candidates = [requested] if requested else _candidates()
    backend = next((name for name in candidates if _failure(name) is None), None)
    if backend is not None:
        _switch_to(backend)
    elif needed:
        raise MissingExtra(_advice(requested))


def _candidates() -> list[str]:
    """Fastest first, after the one that is already loaded."""
    loaded = getattr(sys.modules.get(_RENDERER), "BACKEND", None)
    names = dict.fromkeys([loaded, os.environ.get("PYOPENGL_PLATFORM"), *_FIXES])
    return [name for name in names if name in _FIXES]


@cache
def _failure(backend: str) -> str | None:
    """Why a frame cannot be rendered; tried in a new process, where a crash does no harm."""
    environment = {**os.environ, "MUJOCO_GL": backend, "DISABLE_RENDER_THREAD_OFFLOADING": "1"}
    try:
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE],
            env=environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"no frame in {_PROBE_SECONDS} s"
    if probe.returncode == 0:
        return None
    lines = probe.stderr.strip().splitlines()
    return lines[-1] if lines else f"exit status {probe.returncode}"


def _switch_to(backend: str) -> None:
    os.environ["MUJOCO_GL"] = backend
    if backend == "osmesa":
        # Its render thread is gone by the time an unclosed env is freed, which prints tracebacks.
        os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
    renderer = sys.modules.get(_RENDERER)
    if renderer is None or backend not in _FIXES or backend == renderer.BACKEND:
        return
    # An earlier `import shimmy` selected GLFW, which imports even without a display.
    try:
        importlib.reload(renderer)
    except Exception as error:
        raise InvalidInput(
            f"dm_control was imported before a working GL back end was chosen ({error}); "
            f"start the program with MUJOCO_GL={backend}"
        ) from error


def _advice(requested: str | None) -> str:
    if not requested:
        return (
            "dm_control found no OpenGL back end that can render; it needs "
            f"{_FIXES['egl']}, or {_FIXES['osmesa']}"
        )
    needs = f"it needs {_FIXES[requested]}, or " if requested in _FIXES else ""
    return (
        f"dm_control cannot render with MUJOCO_GL={requested} ({_failure(requested)}); "
        f"{needs}unset MUJOCO_GL to have a working back end chosen"
    )
