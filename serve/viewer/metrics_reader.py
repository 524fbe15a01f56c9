"""Reads a run's metrics.jsonl incrementally, and downsamples each metric to a curve that fits a chart."""

import math
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray

from marl.errors import UserError

MAX_CURVE_POINTS = 200
MetricColumn = NDArray[np.float64]
"""One value per line of the file, or NaN where the line lacks the metric."""
Curve = dict[str, list[float]]
"""Equally long lists under the keys `step` and `value`, and optionally `low` and `high`."""


class MetricsReader:
    """A thread-safe cache of a metrics file, which parses only the lines appended since the previous read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._clear_cache()

    def read_last_step(self) -> int:
        """Return the step of the last line, or 0 if there is none."""
        steps = self._read_columns()["step"]
        return int(steps[-1]) if len(steps) else 0

    def read_curves(self, first_step: float, last_step: float) -> dict[str, Curve]:
        """Return the curve of each metric from `first_step` to `last_step`, inclusive.

        `low` and `high` are an evaluation's confidence interval, or the range of the values that a point averages.
        """
        columns = self._read_columns()
        steps = columns["step"]
        in_range = (first_step <= steps) & (steps <= last_step)
        bound_names = {f"{name}/{bound}" for name in columns for bound in ("low", "high") if name.startswith("eval/")}
        curves = {}
        for name, values in columns.items():
            if name == "step" or name in bound_names:
                continue
            mask = in_range & np.isfinite(values)
            if mask.any():
                low = columns.get(f"{name}/low", values)
                high = columns.get(f"{name}/high", values)
                curves[name] = _downsample_curve(steps[mask], values[mask], low[mask], high[mask])
        return curves

    def _clear_cache(self) -> None:
        self._columns: dict[str, MetricColumn] = {"step": np.empty(0)}
        self._last_line = b""
        self._parsed_bytes = 0

    def _read_columns(self) -> dict[str, MetricColumn]:
        """Add any new complete lines to the cache, and return all columns by metric name."""
        with self._lock:
            if not self.path.exists():
                self._clear_cache()
                return self._columns
            with self.path.open("rb") as file:
                file.seek(self._parsed_bytes - len(self._last_line))
                if file.read(len(self._last_line)) != self._last_line:  # A rollback has truncated the file.
                    self._clear_cache()
                    file.seek(0)
                appended = file.read()
            complete_lines = appended[: appended.rfind(b"\n") + 1]
            if complete_lines:
                self._columns = _concatenate_tables(self._columns, self._parse_lines(complete_lines))
                self._last_line = complete_lines[complete_lines.rfind(b"\n", 0, -1) + 1 :]
                self._parsed_bytes += len(complete_lines)
            return self._columns

    def _parse_lines(self, lines: bytes) -> dict[str, MetricColumn]:
        """Return the numeric columns of the JSON `lines`."""
        try:
            table = pyarrow.json.read_json(pa.BufferReader(lines))
            numeric_names = [field.name for field in table.schema if field.type in (pa.int64(), pa.float64())]
            return {name: np.asarray(table[name], dtype=np.float64) for name in ["step", *numeric_names]}
        except (pa.ArrowInvalid, KeyError):
            raise UserError(f"{self.path} has a line that is not a valid metrics record. Remove that line.") from None


def _concatenate_tables(*tables: dict[str, MetricColumn]) -> dict[str, MetricColumn]:
    """Concatenate `tables` by column name. A column that a table lacks is filled with NaN."""
    names = dict.fromkeys(name for table in tables for name in table)
    padded_tables = [(table, np.full(len(table["step"]), np.nan)) for table in tables]
    return {name: np.concatenate([table.get(name, padding) for table, padding in padded_tables]) for name in names}


def _downsample_curve(steps: MetricColumn, values: MetricColumn, low: MetricColumn, high: MetricColumn) -> Curve:
    """Average `values` over at most MAX_CURVE_POINTS buckets, keeping each bucket's range so spikes stay visible."""
    bucket_starts = np.arange(0, len(steps), math.ceil(len(steps) / MAX_CURVE_POINTS))
    bucket_sizes = np.diff(bucket_starts, append=len(steps))
    curve = {
        "step": steps[bucket_starts + bucket_sizes // 2],
        "value": np.add.reduceat(values, bucket_starts) / bucket_sizes,
    }
    minimums = np.fmin.reduceat(np.fmin(low, values), bucket_starts)
    maximums = np.fmax.reduceat(np.fmax(high, values), bucket_starts)
    if (minimums < maximums).any():
        curve |= {"low": minimums, "high": maximums}
    return {name: column.tolist() for name, column in curve.items()}
