"""Samples every view of a dataset of frames under a cap on the process's memory. Linux only.

python -m benchmarks.larger_than_ram DATASET

The cap is RLIMIT_DATA, which covers all that the process allocates. It does not cover the
system's cache of the files, which the system gives up when memory is short.
"""

import os
import resource
import sys
import time

import numpy as np

import gymreplay as gr

CAP = 1_500_000_000
VIEWS = gr.Transitions(3), gr.Sequences(16), gr.Episodes(16), gr.Unrolls(5, 10)


def main(path: str) -> None:
    # pyarrow's own allocator reserves 1 GB of addresses, which the cap would count.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
    start = time.perf_counter()
    buffer = gr.load(path, storage="disk")
    size = buffer.stats.nbytes
    print(f"{len(buffer):,} steps, {size / 1e9:.1f} GB: {size / CAP:.1f} times the cap")
    print(f"loaded in {time.perf_counter() - start:.0f} s")
    keys = buffer["key"]
    buffer.update(keys, {"policy": np.ones((len(keys), 2)), "value": np.ones(len(keys))})
    for view in VIEWS:
        buffer.sample(32, view)
        start = time.perf_counter()
        for _ in range(20):
            assert buffer.sample(32, view).obs.any()
        print(f"{type(view).__name__}: {(time.perf_counter() - start) * 50:.1f} ms for 32")


if __name__ == "__main__":
    main(sys.argv[1])
