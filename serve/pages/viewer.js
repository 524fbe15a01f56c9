// The viewer's entry point: tabs, run buttons, keyboard shortcuts, and the polling that follows a live run.

const POLL_INTERVAL_MS = 2000;
const VIEWS = new Map([["curves", showCurves], ["episodes", showEpisodes], ["settings", showSettings]]);

function getCurrentView() {
  if (VIEWS.has(state.view)) return state.view;
  return runs.every((run) => run.state === "evaluation") ? "episodes" : "curves";
}

/** Render the button of `run`. It selects the run in the episodes view, and toggles its visibility in the others. */
function renderRunButton(run) {
  const selectsRun = getCurrentView() === "episodes";
  const hiddenNames = getHiddenRunNames();
  const isPressed = selectsRun ? run === getSelectedRun() : !hiddenNames.includes(run.name);
  const hide = (isPressed ? [...hiddenNames, run.name] : hiddenNames.filter((name) => name !== run.name)).join("\n");
  const split = run.splits.includes(state.split) ? state.split : null;
  const attributes = {
    "--role-color": getRunColor(run),
    "aria-pressed": String(isPressed),
    disabled: runs.length < 2 && isPressed,
    onclick: () => updateState(selectsRun ? { ...NO_SELECTION, run: run.name, split } : { hide }),
  };
  const progress = run.steps != null && ` · ${formatInteger(run.step)}/${formatInteger(run.steps)}`;
  return h("button.run", attributes,
    h(run.state === "running" ? "span.dot.pulse" : "span.dot"),
    h("b", {}, run.name),
    h("span.muted.small", {}, run.state, progress));
}

function renderPage() {
  state = readState();
  if (!runs.length) return;
  const view = getCurrentView();
  const renderTab = (name) =>
    h("a", { href: buildLink({ view: name }), "aria-current": name === view && "page" }, name);
  document.title = `${runs.map((run) => run.name).join(", ")} · marl`;
  setChildrenKeepingFocus(getElement("tabs"), [...VIEWS.keys()].map(renderTab));
  setChildrenKeepingFocus(getElement("runs"), runs.map(renderRunButton));
  for (const name of VIEWS.keys()) getElement(name).hidden = name !== view;
  VIEWS.get(view)();
}

/** Fetch the run summaries, render the page if they changed, and schedule the next poll. */
async function pollRuns() {
  try {
    const latestRuns = await fetchJson("runs");
    setErrorMessage("runs", latestRuns.flatMap((run) => (run.error ? `${run.name}: ${run.error}` : [])).join("\n"));
    if (JSON.stringify(latestRuns) !== JSON.stringify(runs)) {
      runs = latestRuns;
      renderPage();
    }
  } catch (error) {
    setErrorMessage("runs", error.message);
    // Invalidate everything, so that the next successful poll reloads all panels.
    panelRequests.clear();
    runs = runs.map((run) => ({ ...run, version: null }));
  }
  // A hidden tab gets no animation frames, so it stops polling.
  setTimeout(() => requestAnimationFrame(pollRuns), POLL_INTERVAL_MS);
}

/** The action of each key, by view. */
const SHORTCUTS = {
  global: {
    1: () => updateState({ view: "curves" }),
    2: () => updateState({ view: "episodes" }),
    3: () => updateState({ view: "settings" }),
    "/": () => getElement(getCurrentView()).querySelector("[type=search]")?.focus(),
    "?": () => getElement("shortcuts").togglePopover(),
  },
  curves: { Escape: resetZoom },
  episodes: {
    j: () => moveSelection(1),
    k: () => moveSelection(-1),
    g: () => updateState({ group: state.group ? null : 1 }),
    e: toggleAllDetails,
  },
};

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const isTyping = event.target.matches("input:not([type=checkbox])");
  const blurField = ["Escape", "Enter"].includes(event.key) && (() => event.target.blur());
  const action = isTyping ? blurField : (SHORTCUTS[getCurrentView()]?.[event.key] ?? SHORTCUTS.global[event.key]);
  if (!action) return;
  if (isTyping || event.key !== "Escape") event.preventDefault();
  action();
});
addEventListener("hashchange", renderPage);
pollRuns();
