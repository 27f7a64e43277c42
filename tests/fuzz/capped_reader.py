"""Reads each file or folder under `sys.argv[1]` with little memory and time, and prints what
`load` and `verify`, or the importer, said of it."""

import json
import re
import resource
import sys
import time
import warnings
from pathlib import Path

import h5py  # noqa: F401
import minari.serialization  # noqa: F401
import pyarrow as pa

import gymreplay as gr
from gymreplay import formats
from gymreplay._datasets.integrity import check_integrity
from gymreplay.formats._detect import detect

MEMORY = 512 << 20
SECONDS = 60


def outcome(read, *arguments):
    try:
        return str(read(*arguments))
    except gr.GymReplayError as error:
        return str(error)


def read(source):
    form = detect(source)
    if form == "gymreplay":
        return [outcome(gr.load, source), outcome(lambda: check_integrity(source).damage)]
    return [outcome(getattr(formats, f"from_{form}"), source)]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    pa.set_memory_pool(pa.system_memory_pool())  # Arrow's own reserves a gigabyte at once.
    sources = sorted(Path(sys.argv[1]).iterdir())
    gr.load(Path(sys.argv[2]))  # The caps are for the refusals, and not for loading the kernels.
    in_use = int(re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
    resource.setrlimit(resource.RLIMIT_AS, (in_use + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + SECONDS,) * 2)
    print(json.dumps({source.name: read(source) for source in sources}))
