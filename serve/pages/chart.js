// An SVG line chart. A series has a `label`, a `color`, a `dash` pattern, the arrays `step` and `value`, and
// optionally the arrays `low` and `high` of a shaded band.

/** The plot's height and margins, in pixels. */
const PLOT = { height: 150, left: 44, right: 10, top: 8, bottom: 20 };
/** A series with at most this many points gets a marker on each. */
const MAX_MARKER_COUNT = 30;
/** A shorter drag counts as a click. */
const MIN_DRAG_PIXELS = 6;

/** Return about `count` round tick values from `low` to `high`, at least `minSpacing` apart. */
function computeTicks(low, high, count, minSpacing = 0) {
  const targetSpacing = Math.max((high - low) / count, minSpacing);
  const power = 10 ** Math.floor(Math.log10(targetSpacing));
  const spacing = power * [1, 2, 5, 10].find((factor) => factor * power >= targetSpacing);
  const first = Math.ceil(low / spacing);
  return Array.from({ length: Math.floor(high / spacing) - first + 1 }, (_, index) => (first + index) * spacing);
}

/** Return the padded [low, high] range of the y axis. It goes below 0 only if some value does. */
function computeValueRange(seriesList) {
  const values = seriesList.flatMap((series) => [...(series.low ?? series.value), ...(series.high ?? series.value)]);
  const low = values.reduce((a, b) => Math.min(a, b));
  const high = values.reduce((a, b) => Math.max(a, b));
  const margin = Math.max((high - low) * 0.08, Math.abs(high) * 0.03) || 1;
  return [low >= 0 ? Math.max(low - margin, 0) : low - margin, high + margin];
}

/** Return the index of the point of `series` that is nearest to `step`. */
function findNearestIndex(series, step) {
  const getDistance = (index) => Math.abs(series.step[index] - step);
  return series.step.reduce((best, _, index) => (getDistance(index) < getDistance(best) ? index : best), 0);
}

/** Render the band, line and markers of `series`. `scaleX` and `scaleY` convert a step and a value to pixels. */
function renderSeries(series, scaleX, scaleY) {
  const formatPoints = (values) =>
    values.map((value, index) => `${scaleX(series.step[index]).toFixed(1)},${scaleY(value).toFixed(1)}`);
  const renderMarker = (value, index) => h("circle", { cx: scaleX(series.step[index]), cy: scaleY(value), r: 2.2 });
  const bandOutline = series.low && [...formatPoints(series.high), ...formatPoints(series.low).reverse()];
  return h("g", { "--series-color": series.color },
    bandOutline && h("path.band", { d: `M${bandOutline.join("L")}Z` }),
    h("path.curve", { d: `M${formatPoints(series.value).join("L")}`, "stroke-dasharray": series.dash }),
    series.step.length <= MAX_MARKER_COUNT && series.value.map(renderMarker));
}

/** Render each series' label and its value nearest to `step`, or its last value if `step` is null.
 *  Series with the same `group` share a row, which starts with the group's name. */
function renderLegend(seriesList, step) {
  const renderEntry = (series) => {
    const swatch = h("path.curve", { d: "M0,4H18", "stroke-dasharray": series.dash, "--series-color": series.color });
    const index = step == null ? -1 : findNearestIndex(series, step);
    const stepSuffix = step != null && series.step[index] !== step && ` at ${formatInteger(series.step[index])}`;
    const value = h("b", {}, formatCompact(series.value.at(index)));
    return h("span", {}, h("svg", { width: 22, height: 8 }, swatch), series.label, " ", value, stepSuffix);
  };
  const groups = Map.groupBy(seriesList, (series) => series.group);
  return [...groups].map(([groupName, groupSeries]) => h("p.row", {}, groupName, groupSeries.map(renderEntry)));
}

/** Render a chart of `seriesList` over `stepRange`.
 *  A drag calls `onZoom(firstStep, lastStep)`, and a click calls `onPointClick(series, step)`. */
function renderChart({ title, subtitle, seriesList, stepRange: [firstStep, lastStep], onZoom, onPointClick }) {
  const plotHeight = PLOT.height - PLOT.top - PLOT.bottom;
  const plot = h("svg.plot", { role: "img", "aria-label": title });
  const legend = h("div.legend.small");
  const caption = h("span.align-end");
  const cursor = h("rect.cursor", { y: PLOT.top, height: plotHeight });
  const [low, high] = computeValueRange(seriesList);
  const getPlotWidth = () => plot.clientWidth - PLOT.left - PLOT.right;
  const scaleX = (step, width = getPlotWidth()) =>
    PLOT.left + (width * (step - firstStep)) / (lastStep - firstStep || 1);
  const scaleY = (value) => PLOT.top + (plotHeight * (high - value)) / (high - low);
  let dragStartStep = null;

  function getPointerStep({ clientX }) {
    const fraction = (clientX - plot.getBoundingClientRect().left - PLOT.left) / getPlotWidth();
    return Math.round(firstStep + (lastStep - firstStep) * Math.min(Math.max(fraction, 0), 1));
  }

  /** Return the point that is nearest to the pointer on the screen, among each series' point nearest to its step. */
  function findNearestPoint(event) {
    const { left, top } = plot.getBoundingClientRect();
    const points = seriesList.map((series) => {
      const index = findNearestIndex(series, getPointerStep(event));
      const step = series.step[index];
      const offsets = [left + scaleX(step) - event.clientX, top + scaleY(series.value[index]) - event.clientY];
      return { series, step, distance: Math.hypot(...offsets) };
    });
    return points.reduce((best, point) => (point.distance < best.distance ? point : best));
  }

  function drawPlot() {
    const width = getPlotWidth();
    setChildren(plot,
      computeTicks(low, high, 5).map((value) => [
        h("line", { x1: PLOT.left, x2: PLOT.left + width, y1: scaleY(value), y2: scaleY(value) }),
        h("text", { x: PLOT.left - 6, y: scaleY(value) + 4, "text-anchor": "end" }, formatCompact(value)),
      ]),
      computeTicks(firstStep, lastStep, 6, 1).map((step) =>
        h("text", { x: scaleX(step, width), y: PLOT.height - 4, "text-anchor": "middle" }, formatInteger(step))),
      seriesList.map((series) => renderSeries(series, (step) => scaleX(step, width), scaleY)),
      cursor);
  }

  /** Move the cursor, caption and legend to `step`, or reset them if it is null. A drag widens the cursor. */
  function moveCursor(step) {
    const startX = scaleX(dragStartStep ?? step);
    const endX = scaleX(step);
    cursor.setAttribute("x", step == null ? 0 : Math.min(startX, endX));
    cursor.setAttribute("width", step == null ? 0 : Math.abs(endX - startX) || 1);
    setChildren(caption, step == null ? subtitle : `step ${formatInteger(step)}`);
    setChildren(legend, renderLegend(seriesList, step));
  }

  plot.onpointermove = (event) => {
    moveCursor(dragStartStep == null ? findNearestPoint(event).step : getPointerStep(event));
  };
  plot.onpointerleave = () => {
    dragStartStep = null;
    moveCursor(null);
  };
  plot.onpointerdown = (event) => {
    if (event.button) return;
    dragStartStep = getPointerStep(event);
    plot.setPointerCapture(event.pointerId);
  };
  plot.onpointerup = (event) => {
    const startStep = dragStartStep;
    const endStep = getPointerStep(event);
    dragStartStep = null;
    if (startStep == null) return;
    if (Math.abs(scaleX(endStep) - scaleX(startStep)) < MIN_DRAG_PIXELS) {
      const point = findNearestPoint(event);
      onPointClick(point.series, point.step);
    } else {
      onZoom(Math.min(startStep, endStep), Math.max(startStep, endStep));
    }
  };
  setChildren(caption, subtitle);
  setChildren(legend, renderLegend(seriesList));
  new ResizeObserver(() => plot.clientWidth && drawPlot()).observe(plot);
  return h("figure.card", {}, h("figcaption.row", {}, h("h3", {}, title), caption), plot, legend);
}
