// The detail panel of the episodes view: one episode, or all episodes of its group side by side.

/** The data and state that the panel shows, as JSON, or null if it is empty. */
let renderedDetailKey = null;

/** Return whether the file numbers of `split` are training steps. */
const hasSteps = (split) => split === "train" || split === "eval";

function renderRewardTag({ reward }) {
  if (reward == null) return h("span.tag.reward", { "--highlight": "var(--negative)" }, "failed");
  const percentage = Math.round(100 * Math.min(Math.max(reward, 0), 1));
  const color = `color-mix(in srgb, var(--positive) ${percentage}%, var(--muted))`;
  return h("span.tag.reward", { "--highlight": color, title: `reward ${reward}` }, reward.toFixed(2));
}

const renderAnswer = (episode) => episode.answer || h("i.muted", {}, "no answer");

const buildTimeline = ({ turns, calls, notes }, run) =>
  new Timeline([...run.roles]).addEvents([...turns, ...calls, ...notes]);

function renderQuestionHeading(episode, split) {
  const metadata = [hasSteps(split) && `step ${state.file}`, episode.source, episode.id && `id ${episode.id}`];
  const searchLink = buildLink({ ...NO_FILTERS, page: null, question: episode.question.slice(0, 2000) });
  return [
    h("p.row.small.muted", {},
      h("span.text", {}, metadata.filter(Boolean).join(" · ")),
      episode.dropped && h("span.tag", { "--highlight": "var(--negative)" }, `dropped: ${episode.dropped}`),
      h("a.align-end", { href: searchLink }, "Every episode of this question")),
    h("h2.text.scroll", {}, episode.question),
    episode.answers.length > 0
      && h("p.text.scroll", {}, h("span.muted", {}, "Expected: "), episode.answers.join("  |  ")),
  ];
}

/** Render a link to each episode of `group`, and one that toggles the side-by-side layout. */
function renderGroupNavigation(group, selectedEpisode) {
  const renderEpisodeLink = (episode) =>
    h("a", { href: buildLink({ row: episode.row, group: null }), "aria-current": episode === selectedEpisode },
      renderRewardTag(episode));
  return h("nav.row.group-navigation", {},
    h("span.label", {}, "Group"),
    group.map(renderEpisodeLink),
    h("a.small.align-end", { href: buildLink({ group: state.group ? null : 1 }) },
      state.group ? "One episode" : "Side by side"));
}

/** Render the episode's answer, scores, counts and error. */
function renderEpisodeResult(episode) {
  const metrics = { f1: episode.f1, em: episode.em, ...episode.parts, ...episode.counts };
  const renderMetric = ([name, value]) => value != null && h("span", {}, `${name} `, h("b", {}, formatCompact(value)));
  return h("div.card.result", {},
    h("p.row", {}, h("span.label", {}, "Answer"), renderRewardTag(episode),
      h("span.row.small.muted.align-end.wide-only", {}, Object.entries(metrics).map(renderMetric))),
    h("p.reply.text.scroll", {}, renderAnswer(episode)),
    episode.error != null && h("p.error.text", {}, episode.error));
}

function renderEpisode(episode, run) {
  const timeline = buildTimeline(episode, run);
  const { turns } = episode;
  return [
    renderEpisodeResult(episode),
    turns.length > 1 && !timeline.hasNestedTurns && renderTurnGraph(turns, timeline),
    timeline.node,
    turns.some((turn) => turn.advantage != null) && h("p.small.muted", {},
      "Trained tokens are underlined: green for an advantage above 0, red below. Less likely tokens are shaded more."),
  ];
}

function renderGroupColumns(group, selectedEpisode, run) {
  const renderColumn = (episode) => {
    // Only the selected episode has `token_spans`. Remove them, so that all columns look alike.
    const turns = episode.turns.map(({ token_spans, ...turn }) => turn);
    return h("div.stack", { "aria-current": String(episode === selectedEpisode) },
      renderEpisodeResult(episode), buildTimeline({ ...episode, turns }, run).node);
  };
  return h("div.columns", {}, group.map(renderColumn));
}

/** Draw the panel unless its content is unchanged, so that a live run's updates do not collapse expanded sections. */
function drawDetail(group, run, split) {
  const detailKey = JSON.stringify([group, state]);
  if (detailKey === renderedDetailKey) return;
  renderedDetailKey = detailKey;
  const panel = getElement("detail");
  const selectedEpisode = group.find((episode) => episode.row === Number(state.row));
  setChildren(panel,
    renderQuestionHeading(selectedEpisode, split),
    group.length > 1 && renderGroupNavigation(group, selectedEpisode),
    state.group && group.length > 1
      ? renderGroupColumns(group, selectedEpisode, run)
      : renderEpisode(selectedEpisode, run));
  panel.querySelector(".columns > [aria-current=true] .result")?.scrollIntoView({ block: "nearest", inline: "center" });
  panel.scrollTop = 0;
}

/** Load and draw the episode that the state's `file` and `row` select. */
function showDetail(run, split) {
  const query = { run: run.name, split, ...pickState("file", "row") };
  const loadGroup = async () => (query.file ? fetchJson("group", query) : null);
  updatePanel("detail", [state, run.version], loadGroup, (group, error) => {
    if (error) clearDetail(renderPlaceholder(error.message));
    else if (group && state.file === query.file && state.row === query.row) drawDetail(group, run, split);
  });
}

function clearDetail(...placeholder) {
  renderedDetailKey = null;
  setChildren(getElement("detail"), placeholder);
}

/** Expand all sections of the panel, or collapse them if all are expanded. */
function toggleAllDetails() {
  const sections = [...getElement("detail").querySelectorAll("details")];
  const shouldExpand = sections.some((section) => !section.open);
  for (const section of sections) section.open = shouldExpand;
}
