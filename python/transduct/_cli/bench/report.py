"""Results as rows of numbers, and as a table."""

from collections.abc import Sequence
from typing import Any

from transduct._cli.bench.measure import Result

Row = dict[str, Any]
# For each unit, what the names of its yardsticks start with.
_YARDSTICKS = {"copies": "copy", "products": "product", "reads": "reading"}


def rows_of(results: Sequence[Result], unit: str = "copies") -> list[Row]:
    """Make a row for each contender.

    The column `unit` is the contender's median time, divided by that of the fastest yardstick.
    """
    yardstick = min(r.median for r in results if r.name.startswith(_YARDSTICKS[unit]))
    return [
        {
            "name": result.name,
            "median_ms": result.median * 1e3,
            "min_ms": min(result.seconds) * 1e3,
            "max_ms": max(result.seconds) * 1e3,
            "runs": len(result.seconds),
            unit: result.median / yardstick,
            "peak_mb": result.peak_bytes / 1e6,
            "loss_error": result.loss_error,
            "gradient_error": result.gradient_error,
        }
        for result in results
    ]


def table(title: str, rows: Sequence[Row]) -> str:
    """Aligned columns under a title."""
    unit = next(unit for unit in _YARDSTICKS if unit in rows[0])
    has_errors = any(row["gradient_error"] is not None for row in rows)
    lines = [
        title,
        f"  {'':24}{'median ms':>10}{'min - max':>20}{unit:>9}{'peak MB':>9}"
        + (f"{'loss err':>10}{'grad err':>10}" if has_errors else ""),
    ]
    for row in rows:
        spread = f"{row['min_ms']:.2f} - {row['max_ms']:.2f}" if row["runs"] > 1 else "one run"
        errors = (row["loss_error"], row["gradient_error"])
        lines.append(
            f"  {row['name']:24}{row['median_ms']:10.2f}{spread:>20}{row[unit]:9.2f}"
            f"{row['peak_mb']:9.1f}"
            + "".join(" " * 10 if error is None else f"{error:10.1e}" for error in errors).rstrip()
        )
    return "\n".join(lines)
