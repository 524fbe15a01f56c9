"""Plot reward against calls and tokens as SVG, without a plotting library."""

import html
import math
from collections.abc import Iterator, Sequence

from marl.evaluation.refinement_sweep import PASS_AT_N
from marl.records import Metrics

COLORS = ("#000000", "#d55e00", "#0072b2", "#009e73", "#cc79a7", "#999999")

# All sizes are in pixels.
PANEL_WIDTH = 380
PANEL_HEIGHT = 260
SIDE_MARGIN = 60
TOP_MARGIN = 50
PANEL_BOTTOM = TOP_MARGIN + PANEL_HEIGHT
LEGEND_ENTRY_WIDTH = 140


def render_sweep_plot(rows: Sequence[Metrics]) -> str:
    """Return an SVG document of the rows of `compute_sweep_metrics`, with one panel for calls and one for tokens."""
    colors = dict(zip(dict.fromkeys(row["method"] for row in rows), COLORS, strict=False))
    size = f'width="{2 * PANEL_WIDTH + 3 * SIDE_MARGIN - 20}" height="{PANEL_BOTTOM + 50}"'
    y_label = _render_text(-TOP_MARGIN - PANEL_HEIGHT / 2, 16, "reward, with its 95% interval")
    elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        *_render_panel(rows, "calls", SIDE_MARGIN, colors),
        *_render_panel(rows, "tokens", 2 * SIDE_MARGIN + PANEL_WIDTH, colors),
        *_render_legend(colors),
        f'<g transform="rotate(-90)">{y_label}</g>',
        "</svg>\n",
    ]
    return "\n".join(elements)


def _render_legend(colors: dict[str, str]) -> Iterator[str]:
    for index, (method, color) in enumerate(colors.items()):
        x = SIDE_MARGIN + LEGEND_ENTRY_WIDTH * index
        yield f'<circle cx="{x}" cy="20" r="4" fill="{color}"/>'
        yield _render_text(x + 10, 24, method, "start")


def _render_panel(rows: Sequence[Metrics], cost_name: str, left: int, colors: dict[str, str]) -> Iterator[str]:
    """Yield the axes, and a line with error bars for each method, of reward against the metric `cost_name`."""
    x_ticks = _compute_ticks(0, 1.05 * max(row[cost_name] for row in rows))
    y_ticks = _compute_ticks(min(row["reward/low"] for row in rows), max(row["reward/high"] for row in rows))

    def scale_x(cost: float) -> float:
        return round(left + PANEL_WIDTH * cost / x_ticks[-1], 1)

    def scale_y(reward: float) -> float:
        return round(TOP_MARGIN + PANEL_HEIGHT * (y_ticks[-1] - reward) / (y_ticks[-1] - y_ticks[0]), 1)

    for tick in y_ticks:
        grid_line = f'<path d="M{left} {scale_y(tick)}h{PANEL_WIDTH}" stroke="#ddd"/>'
        yield grid_line + _render_text(left - 6, scale_y(tick) + 4, f"{tick:g}", "end")
    for tick in x_ticks:
        yield _render_text(scale_x(tick), PANEL_BOTTOM + 18, f"{tick:,.10g}")
    yield _render_text(left + PANEL_WIDTH / 2, PANEL_BOTTOM + 38, f"{cost_name} for one answer")
    for method, color in colors.items():
        method_rows = sorted((row for row in rows if row["method"] == method), key=lambda row: row[cost_name])
        points = " ".join(f"{scale_x(row[cost_name])},{scale_y(row['reward'])}" for row in method_rows)
        dash_pattern = "4" if method == PASS_AT_N else "none"
        yield f'<polyline points="{points}" fill="none" stroke="{color}" stroke-dasharray="{dash_pattern}"/>'
        for row in method_rows:
            x = scale_x(row[cost_name])
            error_bar = f"M{x} {scale_y(row['reward/low'])}V{scale_y(row['reward/high'])}"
            yield f'<path d="{error_bar}" stroke="{color}" opacity="0.4"/>'
            yield f'<circle cx="{x}" cy="{scale_y(row["reward"])}" r="4" fill="{color}"/>'


def _compute_ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced round numbers that cover the range from `low` to `high`."""
    if high <= low:
        high = low + 1
    min_spacing = (high - low) / 6
    magnitude = 10 ** math.floor(math.log10(min_spacing))
    spacing = next(magnitude * factor for factor in (1, 2, 5, 10) if magnitude * factor >= min_spacing)
    return [round(spacing * index, 10) for index in range(math.floor(low / spacing), math.ceil(high / spacing) + 1)]


def _render_text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}">{html.escape(text)}</text>'
