// The settings view: a table with a column for each run. Settings that differ between runs come first.

/** Return a [dotted key, formatted value] pair for each leaf of the nested settings `value`. */
function flattenSettings(value, key = "") {
  const isSection = value?.constructor === Object && Object.keys(value).length > 0;
  if (!isSection) return [[key, formatValue(value)]];
  return Object.entries(value).flatMap(([name, child]) => flattenSettings(child, key ? `${key}.${name}` : name));
}

function renderSettingsTable(visibleRuns, settingsByRun) {
  const columns = settingsByRun.map((settings) => new Map(flattenSettings(settings)));
  const keys = [...new Set(columns.flatMap((column) => [...column.keys()]))];
  const isDifferent = (key) => new Set(columns.map((column) => column.get(key))).size > 1;
  const renderRunHeader = (run) => h("td.role", { "--role-color": getRunColor(run) }, h("b", {}, run.name));
  const renderRow = (key) => h(isDifferent(key) ? "tr.differs" : "tr", {},
    h("th", {}, key), columns.map((column) => h("td.text", {}, column.get(key) ?? "–")));
  return h("table.card", {},
    h("tr", {}, h("th"), visibleRuns.map(renderRunHeader)),
    keys.filter(isDifferent).map(renderRow),
    keys.filter((key) => !isDifferent(key)).map(renderRow));
}

function showSettings() {
  const visibleRuns = getVisibleRuns();
  updatePanel(
    "settings",
    visibleRuns.map((run) => [run.name, run.state]),
    () => Promise.all(visibleRuns.map((run) => fetchJson("settings", { run: run.name }))),
    (settingsByRun, error) => {
      const content = error ? renderPlaceholder(error.message) : renderSettingsTable(visibleRuns, settingsByRun);
      setChildren(getElement("settings"), content);
    },
  );
}
