// The viewer's state and data loading. The state is stored in the URL fragment, so every view has a link.

let state = readState();
/** The summary of each run, from the latest poll of /api/runs. */
let runs = [];
/** The current error message of each source. */
const errorMessages = new Map();
/** The latest load request of each panel. */
const panelRequests = new Map();

function readState() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** Encode `values` as a query string, omitting null and empty values. */
const encodeQuery = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));
/** Return a link to the current state with `changes` applied. */
const buildLink = (changes) => `#${encodeQuery({ ...state, ...changes })}`;

/** Return the run that the state names, or undefined if this viewer lacks it. An episode's link must name its run. */
function getSelectedRun() {
  if (state.run) return runs.find((run) => run.name === state.run);
  return state.file && runs.length > 1 ? undefined : runs[0];
}

const pickState = (...names) => Object.fromEntries(names.map((name) => [name, state[name]]));
const getHiddenRunNames = () => state.hide?.split("\n") ?? [];
const getVisibleRuns = () =>
  runs.filter((run) => run.state !== "unreadable" && !getHiddenRunNames().includes(run.name));
const getRunColor = (run) => getPaletteColor(runs.findIndex((other) => other.name === run.name));

/** Apply `changes` to the state, and render. A null value removes its key. With `replace`, add no history entry. */
function updateState(changes, { replace = false } = {}) {
  history[replace ? "replaceState" : "pushState"](null, "", buildLink(changes));
  dispatchEvent(new Event("hashchange"));
}

/** Return the JSON response of /api/`route`, or throw an Error with the server's message. */
async function fetchJson(route, parameters = {}) {
  const response = await fetch(`api/${route}?${encodeQuery(parameters)}`).catch(() => {
    throw new Error("Cannot connect to the viewer. Restart marl view, and open the URL that it prints.");
  });
  const body = await response.json();
  if (!response.ok) throw new Error(body.error);
  return body;
}

/** Call `load` and then `render(value, error)` for `panel`, unless `cacheKey` equals that of its latest request.
 *  Each panel runs one load at a time. Of the requests that arrive during a load, only the last one runs. */
function updatePanel(panel, cacheKey, load, render) {
  const previous = panelRequests.get(panel);
  const request = { cacheKey: JSON.stringify(cacheKey) };
  if (previous?.cacheKey === request.cacheKey) return;
  panelRequests.set(panel, request);
  request.done = (async () => {
    await previous?.done;
    if (panelRequests.get(panel) !== request) return;
    const result = await load().then((value) => ({ value }), (error) => ({ error }));
    if (panelRequests.get(panel) === request) queueMicrotask(() => render(result.value, result.error));
  })();
}

/** Show `message` in the error banner, replacing the previous one of `source`. An empty message clears it. */
function setErrorMessage(source, message) {
  if (errorMessages.get(source) === message) return;
  errorMessages.set(source, message);
  setChildren(getElement("errors"), [...errorMessages.values()].map((text) => text && h("p.error.text", {}, text)));
}

/** Replace the children of `node`, and move the keyboard focus to the new link or button with the same index. */
function setChildrenKeepingFocus(node, ...children) {
  const focusIndex = [...node.querySelectorAll("a, button")].indexOf(document.activeElement);
  setChildren(node, children).querySelectorAll("a, button")[focusIndex]?.focus({ preventScroll: true });
}

const renderPlaceholder = (text) => h("p.empty.text", {}, text);

/** Set the value of a form field, unless the user is typing in it. */
function setFieldValue(field, value) {
  if (field !== document.activeElement || field.tagName === "SELECT") field.value = value ?? "";
}
