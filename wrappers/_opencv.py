"""OpenCV, imported when it is first needed."""

from __future__ import annotations

import importlib
from types import ModuleType

from gymreplay._errors import MissingExtra


def opencv() -> ModuleType:
    try:
        return importlib.import_module("cv2")
    except ImportError as error:
        raise MissingExtra(
            f"OpenCV cannot be imported ({error}). Either install the system libraries that "
            "opencv-python needs (`apt install libgl1 libglib2.0-0`), or use the wheel that needs "
            "none (`pip uninstall -y opencv-python opencv-python-headless`, then "
            "`pip install opencv-python-headless`)"
        ) from error
