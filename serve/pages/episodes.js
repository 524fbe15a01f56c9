// The episodes view: the filters and the paginated list of episodes.

const FILTER_NAMES = ["question", "first", "last", "min_reward", "max_reward", "only", "order"];
const NO_FILTERS = Object.fromEntries(FILTER_NAMES.map((name) => [name, null]));
const NO_SELECTION = { page: null, file: null, row: null };
const SPLIT_LABELS = { train: "Training", eval: "Evaluations in training", evaluation: "Evaluation" };

/** The latest response of /api/episodes. */
let searchResult = { episodes: [] };
/** The number of responses that reported unread files. It is part of the cache key, so each triggers a new search. */
let partialResultCount = 0;
/** The index of the episode to select once the next page has loaded: 0 or -1. */
let pendingSelectionIndex = 0;
/** The file and row of the episode that the list last scrolled to. */
let scrolledLocation = null;
/** The run and split of `searchResult`. */
let listedSource = {};
/** The text field that the user is editing. Its further keystrokes add no history entries. */
let editedField = null;

/** Select an episode of the list. The state names its run and split, so that its link is valid in any viewer. */
const selectEpisode = ({ file, row }, options) => updateState({ ...listedSource, file, row }, options);
const isSelected = (episode) => episode.file === Number(state.file) && episode.row === Number(state.row);

/** Render a button for each episode, and the question above the first episode of each group. */
function renderListItems(episodes, split) {
  return episodes.map((episode, index) => {
    const previous = episodes[index - 1];
    const startsGroup = previous?.file !== episode.file || previous.draw !== episode.draw;
    const flag = ["dropped", "capped"].find((name) => episode[name]);
    return [
      startsGroup && h("p.list-question", {},
        h("b", {}, episode.question),
        hasSteps(split) && h("span.muted.small", {}, `step ${episode.file}`)),
      h("button.list-item", { onclick: () => selectEpisode(episode) },
        renderRewardTag(episode),
        h("span.truncate", {}, renderAnswer(episode)),
        flag && h("span.muted.small.align-end", {}, flag)),
    ];
  });
}

function renderPager({ count, page, pages, unread }) {
  const renderPageButton = (targetPage, label, arrow) => {
    const disabled = targetPage < 0 || targetPage >= pages;
    return h("button", { disabled, "aria-label": label, onclick: () => openPage(targetPage) }, arrow);
  };
  return [
    h("span", { id: "count" }, formatCount(count, "episode"), unread > 0 && " so far"),
    unread > 0 && h("span.muted.pulse", {}, `${formatCount(unread, "file")} to read`),
    pages > 1 && h("span.align-end", {},
      renderPageButton(page - 1, "Previous page", "‹"),
      ` ${formatInteger(page + 1)} of ${formatInteger(pages)} `,
      renderPageButton(page + 1, "Next page", "›")),
  ];
}

/** Open `page` of the list, and select its first episode, or its last if `selectionIndex` is -1. */
function openPage(page, selectionIndex = 0) {
  pendingSelectionIndex = selectionIndex;
  updateState({ ...NO_SELECTION, page: page || null }, { replace: true });
}

/** Highlight the selected episode. Scroll to it only once, so that later renders do not undo the user's scrolling. */
function highlightSelection() {
  const selectedLocation = `${state.file} ${state.row}`;
  getElement("list").querySelectorAll(".list-item").forEach((item, index) => {
    const isCurrent = isSelected(searchResult.episodes[index]);
    item.setAttribute("aria-current", isCurrent);
    if (!isCurrent || selectedLocation === scrolledLocation) return;
    scrolledLocation = selectedLocation;
    item.scrollIntoView({ block: "nearest" });
  });
}

/** Draw a search's `result` or `error`. Then select an episode if none is, or search again if files are unread. */
function drawList(result, error, { run, split }) {
  listedSource = { run, split };
  searchResult = result ?? { episodes: [] };
  const { episodes } = searchResult;
  const emptyMessage = error?.message ?? (result.unread ? "Reading…" : "No episode matches.");
  const items = episodes.length ? renderListItems(episodes, split) : renderPlaceholder(emptyMessage);
  setChildrenKeepingFocus(getElement("list"), items);
  setChildrenKeepingFocus(getElement("pager"), result && renderPager(result));
  setErrorMessage("episodes", result?.corrupt.length > 0 && `Skipped corrupt files: ${result.corrupt.join(", ")}`);
  highlightSelection();
  if (result?.unread) partialResultCount += 1;
  if (getElement("episodes").hidden) return;
  const defaultEpisode = episodes.at(pendingSelectionIndex);
  pendingSelectionIndex = 0;
  if (!defaultEpisode && !state.file) clearDetail();
  if (defaultEpisode && !state.file) {
    selectEpisode(defaultEpisode, { replace: true });
  } else if (result?.unread) {
    showEpisodes();
  }
}

/** Empty the list, cancel the pending loads, and show `message` in place of an episode. */
function showInvalidLink(message) {
  for (const panel of ["list", "detail"]) panelRequests.delete(panel);
  searchResult = { episodes: [] };
  for (const id of ["list", "pager"]) setChildren(getElement(id));
  clearDetail(h("p.error.text", {}, message));
}

function showEpisodes() {
  const run = getSelectedRun();
  if (!run) {
    const cause = state.run ? `This viewer has no run named ${state.run}.` : "This link does not name its run.";
    return showInvalidLink(`${cause} Select a run above, or pass its directory to marl view.`);
  }
  const fields = getElement("filters").elements;
  const split = state.split || run.splits[0];
  if (String([...fields.split.options].map((option) => option.value)) !== String(run.splits)) {
    setChildren(fields.split, run.splits.map((name) => h("option", { value: name }, SPLIT_LABELS[name] ?? name)));
  }
  setFieldValue(fields.split, split);
  if (!run.splits.includes(split)) {
    return showInvalidLink(run.error ?? `${run.name} has no split or evaluation named ${split}. Select another.`);
  }
  FILTER_NAMES.forEach((name) => setFieldValue(fields[name], state[name]));
  getElement("step-range").hidden = !hasSteps(split);
  const query = { run: run.name, split, ...pickState(...FILTER_NAMES, "page") };
  if (!hasSteps(split)) Object.assign(query, { first: null, last: null });
  const cacheKey = [query, run.version, partialResultCount, Boolean(state.file)];
  updatePanel("list", cacheKey, () => fetchJson("episodes", query), (result, error) => drawList(result, error, query));
  highlightSelection();
  showDetail(run, split);
}

/** Select the next episode if `offset` is 1, or the previous one if it is -1, continuing on the adjacent page. */
function moveSelection(offset) {
  const index = searchResult.episodes.findIndex(isSelected) + offset;
  const episode = searchResult.episodes[index < -1 ? 0 : index];
  const page = searchResult.page + offset;
  if (episode) selectEpisode(episode, { replace: true });
  else if (page >= 0 && page < searchResult.pages) openPage(page, Math.min(offset, 0));
}

getElement("filters").addEventListener("submit", (event) => event.preventDefault());
getElement("filters").addEventListener("input", ({ target }) => {
  getElement("list").scrollTop = 0;
  updateState({ ...NO_SELECTION, [target.name]: target.value }, { replace: target === editedField });
  editedField = target.tagName === "SELECT" ? null : target;
});
getElement("filters").addEventListener("focusout", () => (editedField = null));
// A field that has the focus keeps its text, which would then differ from the restored state.
addEventListener("popstate", () => editedField?.blur());
