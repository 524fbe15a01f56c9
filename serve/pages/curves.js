// The curves view: a chart for each metric, with a series for each run and role.

/** The titles of the charts that are shown by default, in display order. */
const DEFAULT_CHART_TITLES = new Map([
  ["reward", "Reward"],
  ["eval/reward", "Evaluation reward"],
  ["eval/f1", "Evaluation F1"],
  ["entropy", "Entropy"],
  ["logprob_gap", "Learner against sampler"],
  ["staleness", "Staleness"],
  ["reply_tokens", "Reply length"],
  ["prompt_tokens", "Prompt length"],
  ["time", "Seconds by phase"],
  ["value/explained_variance", "Critic's explained variance"],
]);
const DASH_PATTERNS = [null, "5 3", "1.5 3", "8 3 1.5 3", "12 4", "3 6"];

/** Split a metric's name into its `chartName` and its `seriesName`, which is a dataset, a role or a phase. */
function parseMetricName(metric, roles) {
  const [, evalPrefix = "", dataset, path] = metric.match(/^(eval\/)?(?:sets\/([^/]+)\/)?(.*)$/s);
  const [firstPart, ...otherParts] = path.split("/");
  let name = path;
  let label = "";
  if (otherParts.length && roles.includes(firstPart)) {
    name = otherParts.join("/");
    label = firstPart;
  } else if (otherParts.length && (firstPart === "time" || firstPart === "staleness")) {
    name = firstPart;
    label = otherParts.join("/");
  } else if (path.startsWith("reward/role:")) {
    name = "reward";
    label = path.slice("reward/role:".length);
  }
  return { chartName: evalPrefix + name, seriesName: [dataset, label].filter(Boolean).join(" ") };
}

/** Return a [chart name, series list] pair for each chart that has data. The default charts come first. */
function groupSeriesByChart(visibleRuns, curvesByRun) {
  const charts = new Map([...DEFAULT_CHART_TITLES.keys()].map((name) => [name, []]));
  visibleRuns.forEach((run, runIndex) => {
    for (const [metric, curve] of Object.entries(curvesByRun[runIndex])) {
      const { chartName, seriesName } = parseMetricName(metric, run.roles);
      if (!charts.has(chartName)) charts.set(chartName, []);
      charts.get(chartName).push({ ...curve, run, metric, name: seriesName });
    }
  });
  return [...charts].filter(([, seriesList]) => seriesList.length);
}

/** Add a label, color and dash pattern to each series.
 *  With one run, the color identifies the role. With several, it identifies the run, and the dash pattern the role. */
function styleSeries(seriesList, hasSeveralRuns) {
  const names = [...new Set(seriesList.map((series) => series.name))];
  return seriesList.map((series) => {
    const { run, name } = series;
    const label = name || (names.length > 1 ? "overall" : "");
    const nameIndex = names.indexOf(name);
    if (hasSeveralRuns) {
      const dash = DASH_PATTERNS[nameIndex % DASH_PATTERNS.length];
      return { ...series, label: label || run.name, group: label && run.name, color: getRunColor(run), dash };
    }
    const colorIndex = run.roles.includes(name) ? run.roles.indexOf(name) : nameIndex;
    return { ...series, label, color: name ? getPaletteColor(colorIndex) : "var(--foreground)" };
  });
}

function openEpisodesAtStep(series, step) {
  const split = series.metric.startsWith("eval/") ? "eval" : "train";
  const filters = { ...NO_FILTERS, first: step, last: step };
  updateState({ ...NO_SELECTION, ...filters, view: "episodes", run: series.run.name, split });
}

function drawCharts(visibleRuns, curvesByRun) {
  const searchText = (state.metric ?? "").trim().toLowerCase();
  const charts = groupSeriesByChart(visibleRuns, curvesByRun);
  const allSeries = charts.flatMap(([, seriesList]) => seriesList);
  const endSteps = new Set(allSeries.flatMap((series) => [series.step[0], series.step.at(-1)]));
  const stepRange = [Math.min(...endSteps), Math.max(...endSteps)];
  const figures = charts.flatMap(([name, seriesList]) => {
    const title = DEFAULT_CHART_TITLES.get(name);
    const searchableText = [title ?? "", ...seriesList.map((series) => series.metric)].join(" ").toLowerCase();
    const isVisible = searchText ? searchableText.includes(searchText) : state.all_metrics || title;
    if (!isVisible) return [];
    return renderChart({
      title: title ?? name,
      subtitle: title && name,
      seriesList: styleSeries(seriesList, visibleRuns.length > 1),
      stepRange,
      onZoom: (from, to) => updateState({ from, to }),
      onPointClick: openEpisodesAtStep,
    });
  });
  const emptyMessage = charts.length ? "No metric has that name." : "No metrics yet.";
  setChildren(getElement("charts"), figures.length ? figures : renderPlaceholder(emptyMessage));
}

function showCurves() {
  const visibleRuns = getVisibleRuns();
  setFieldValue(getElement("metric"), state.metric);
  getElement("all-metrics").checked = Boolean(state.all_metrics);
  setChildren(getElement("reset-zoom"), `Steps ${state.from ?? 0} to ${state.to ?? "the last"} ×`);
  getElement("reset-zoom").hidden = !(state.from || state.to);
  const fetchCurves = (run) => fetchJson("curves", { run: run.name, first: state.from, last: state.to });
  updatePanel(
    "curves",
    [visibleRuns.map((run) => [run.name, run.version]), pickState("from", "to", "metric", "all_metrics")],
    () => Promise.all(visibleRuns.map(fetchCurves)),
    (curvesByRun, error) => {
      if (error) setChildren(getElement("charts"), renderPlaceholder(error.message));
      else drawCharts(visibleRuns, curvesByRun);
    },
  );
}

function resetZoom() {
  if (state.from || state.to) updateState({ from: null, to: null });
}

getElement("metric").addEventListener("input", ({ target }) => {
  updateState({ metric: target.value }, { replace: true });
});
getElement("all-metrics").addEventListener("change", ({ target }) => {
  updateState({ all_metrics: target.checked ? 1 : null });
});
getElement("reset-zoom").addEventListener("click", resetZoom);
