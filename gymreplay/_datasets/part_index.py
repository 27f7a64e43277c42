"""A part's index.json: its segments, in order. Unlisted files are ignored."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from gymreplay._datasets.filesystem.files import check_document, get_document, put_document, reading
from gymreplay._datasets.filesystem.locations import Location
from gymreplay._datasets.json_codec import JSONObject, counted
from gymreplay._datasets.limits import FILE_BYTES, at_most
from gymreplay._store.addressing import MOST_LANES

INDEX_FILE = "index.json"
SEGMENT_NAME = re.compile(r"rows-[0-9]{12,19}-[0-9]{12,19}\.parquet")

_COUNTS = ("start", "stop", "lanes", "raw_size", "size")


@dataclass(frozen=True)
class Segment:
    """One Parquet file, with the rows numbered from `start` up to but not including `stop`."""

    start: int
    stop: int
    lanes: int  # one more than its highest lane
    raw_size: int  # about how many bytes its rows take in memory
    size: int
    sha256: str
    part_id: str = field(default="", compare=False)  # of the index that it was read from

    @property
    def file(self) -> str:
        return f"rows-{self.start:012d}-{self.stop:012d}.parquet"

    @property
    def rows(self) -> int:
        return self.stop - self.start


def lanes_in(segments: Sequence[Segment]) -> int:
    """How many lane numbers a part uses."""
    return max((segment.lanes for segment in segments), default=0)


def rows_in(segments: Sequence[Segment]) -> int:
    return segments[-1].stop if segments else 0


def write_index(part: Location, segments: Sequence[Segment], part_id: str) -> bytes:
    keys = ("file", *_COUNTS, "sha256")
    entries = [{key: getattr(segment, key) for key in keys} for segment in segments]
    return put_document(part / INDEX_FILE, {"id": part_id, "segments": entries})


def part_id_in(index: JSONObject) -> str:
    """The id that distinguishes a part from a later one of the same name. Old parts have none."""
    return str(index.get("id", ""))


def read_index(part: Location) -> tuple[Segment, ...]:
    file = part / INDEX_FILE
    with reading(file):
        data = get_document(file)
        check_document(data)
        index = json.loads(data)
        part_id = part_id_in(index)
        segments: list[Segment] = []
        for entry in index["segments"]:
            counts = {name: counted(entry[name]) for name in _COUNTS}
            segment = Segment(**counts, sha256=str(entry["sha256"]), part_id=part_id)
            at_most(segment.lanes, MOST_LANES, "lanes in a part")
            at_most(segment.size, FILE_BYTES, "bytes in a file")
            expected = rows_in(segments)
            if segment.start != expected or segment.rows < 1 or entry["file"] != segment.file:
                raise ValueError(f"{entry['file']!r} does not follow on from row {expected}")
            segments.append(segment)
        return tuple(segments)
