"""The columns of extras, which appear when a name is first recorded."""

from collections.abc import Callable, Mapping

import numpy as np

from gymreplay._errors import InvalidInput
from gymreplay._store.columns import ObjectColumn, SparseColumn
from gymreplay._store.memory import Recycler, Region
from gymreplay._store.pool import Pool
from gymreplay._store.rows import EXTRAS, OBS_EXTRAS, Array, Loose, objects
from gymreplay._store.values import NUMERIC_KINDS, cast_exactly

LooseColumn = SparseColumn | ObjectColumn

# Extras that the buffer itself reads.
WEIGHT = EXTRAS + "weight"
PRIORITY = EXTRAS + "priority"


class LooseColumns:
    """One column for each name in `Rows.loose`."""

    def __init__(
        self, pool: Pool, recycler: Recycler, make_region: Callable[[int], Region]
    ) -> None:
        self.columns: dict[str, LooseColumn] = {}
        self.of_steps: dict[str, LooseColumn] = {}
        self.of_observations: dict[str, LooseColumn] = {}
        self._pool = pool
        self._recycler, self._make_region = recycler, make_region

    def fits(self, loose: Mapping[str, Loose]) -> bool:
        """Whether the values can be written as they are."""
        for name, (_, values) in loose.items():
            column = self.columns.get(name)
            if column is None or column.dtype != values.dtype or column.shape != values.shape[1:]:
                return False
            if name in (WEIGHT, PRIORITY):
                _check_factor(name, values)
        return True

    def admit(self, loose: Mapping[str, Loose], dry_run: bool = False) -> dict[str, Loose]:
        """Make or widen the columns that the values need, and give them in those columns' dtypes.

        If any value is refused, nothing has changed. No rows may be waiting to be written.
        """
        admitted, changed = {}, {}
        for name, (index, given) in loose.items():
            if not len(index):
                continue
            self._check_name(name, loose)
            column, values = self._column_for(name, given)
            admitted[name] = Loose(index, values)
            if column is not self.columns.get(name):
                changed[name] = column
        if changed and not dry_run:
            self.columns.update(changed)
            self.of_steps = self._named(EXTRAS)
            self.of_observations = self._named(OBS_EXTRAS)
        return admitted

    def _named(self, prefix: str) -> dict[str, LooseColumn]:
        return {
            name.removeprefix(prefix): self.columns[name]
            for name in sorted(self.columns)
            if name.startswith(prefix)
        }

    def _check_name(self, name: str, beside: Mapping[str, Loose]) -> None:
        kind, _, short = name.partition("/")
        twin = {EXTRAS: OBS_EXTRAS, OBS_EXTRAS: EXTRAS}.get(kind + "/")
        if twin and (twin + short in self.columns or twin + short in beside):
            raise InvalidInput(
                f"the extra {short!r} is recorded both for steps and for observations; rename one"
            )

    def _column_for(self, name: str, values: Array) -> tuple[LooseColumn, Array]:
        column = self.columns.get(name)
        if name in (WEIGHT, PRIORITY):
            _check_factor(name, values)
        if column is None and values.dtype.hasobject:
            return ObjectColumn(), values
        if column is None:
            return self._sparse(values.shape[1:], values.dtype), values
        if isinstance(column, ObjectColumn):
            return column, values if values.dtype.hasobject else objects(list(values))
        if values.dtype.hasobject or values.shape[1:] != column.shape:
            given = f"{values[0]!r:.60}" if values.dtype.hasobject else f"shape {values.shape[1:]}"
            raise InvalidInput(
                f"{name} holds numbers of shape {column.shape}, but got {given}; "
                "keep one shape for each name, or name it in the recorder's ragged_keys"
            )
        is_same_kind = NUMERIC_KINDS.index(values.dtype.kind) <= NUMERIC_KINDS.index(
            column.dtype.kind
        )
        if is_same_kind and (cast := cast_exactly(values, column.dtype)) is not None:
            return column, cast
        return self._widen(name, column, values)

    def _widen(self, name: str, column: SparseColumn, values: Array) -> tuple[SparseColumn, Array]:
        """An info that is 1 at first and 2.7 later must not be rounded."""
        dtype = np.promote_types(column.dtype, values.dtype)
        rows, held = column.held(self._pool.used_rows) if dtype != column.dtype else (None, values)
        cast, cast_held = cast_exactly(values, dtype), cast_exactly(held, dtype)
        if cast is None or cast_held is None:
            raise InvalidInput(
                f"{name} holds {column.dtype}, and no dtype holds both that and these "
                f"{values.dtype} values exactly; keep one dtype for each name"
            )
        if rows is not None:
            column = self._sparse(column.shape, dtype)
            column.write(rows, cast_held)
        return column, cast

    def _sparse(self, shape: tuple[int, ...], dtype: np.dtype) -> SparseColumn:
        column = SparseColumn(shape, dtype, self._recycler, self._make_region)
        column.grow(self._pool.room)
        return column


def _check_factor(name: str, values: Array) -> None:
    is_scalar = not values.dtype.hasobject and values.ndim == 1
    if not is_scalar or not ((values >= 0) & np.isfinite(values)).all():
        raise InvalidInput(
            f"{name} must be one finite number of at least 0 for each step, not {values!r:.80}; "
            "the buffer reads this extra, so give anything else another name"
        )
