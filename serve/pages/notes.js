// Renders a workflow's notes. Those of `marl.workflows.refine` have custom renderers, and others list their fields.

/** A user's workflow can reuse a `kind`, so a note matches only if it also has the `requiredFields`. */
const NOTE_TYPES = [
  { kind: "attempt", requiredFields: ["number", "turns", "answer"], render: renderAttemptNote, nestsTurns: true },
  {
    kind: "round",
    requiredFields: ["turns", "conflicts", "verdicts", "changes", "reference"],
    render: renderRoundNote,
    nestsTurns: true,
  },
  { kind: "refined", requiredFields: ["method", "stopped", "answer"], render: renderRefinedNote },
];
const VERDICT_LABELS = { replace: "replaced", keep: "kept", tie: "a tie, so kept", unsettled: "unsettled, so kept" };

const findNoteType = (note) =>
  NOTE_TYPES.find(({ kind, requiredFields }) => kind === note.kind && requiredFields.every((name) => name in note));
const renderStepLabel = (stepId) => h("b", {}, stepId === 0 ? "Answer " : `Step ${stepId} `);
const renderAttemptLabel = (index) => index != null && h("span.muted.small", {}, ` attempt ${index + 1}`);

/** Render `note`. `nestedTurns` is a node with the turns that belong to it. */
function renderNote(note, nestedTurns) {
  const { type, kind, ...fields } = note;
  const content = findNoteType(note)?.render(note, nestedTurns) ?? [h("h3", {}, kind), renderFields(fields)];
  return h("article.card.note.stack", {}, content);
}

function renderAttemptNote({ number, turns, answer }, nestedTurns) {
  const turnCount = h("span.muted.small", {}, ` ${formatCount(turns.length, "turn")} · `);
  return h("details", {},
    h("summary.truncate", {}, h("b", {}, `Attempt ${number + 1}`), turnCount, answer),
    nestedTurns);
}

function renderChange({ step, before, after, attempt }) {
  const source = attempt == null ? h("span.muted.small", {}, " rechecked") : renderAttemptLabel(attempt);
  return h("li", {},
    renderStepLabel(step), before != null && [h("del", {}, before), " → "], h("ins", {}, after), source);
}

/** Render one verdict, with those of the round's `conflicts` that concern the same reasoning step. */
function renderVerdict({ step, verdict, reason }, conflicts) {
  const stepConflicts = conflicts.filter((conflict) => conflict.step === step);
  const renderCandidate = ({ candidate, attempt }) =>
    [h("span.muted", {}, " against "), candidate, renderAttemptLabel(attempt)];
  const kinds = [...new Set(stepConflicts.map((conflict) => conflict.kind))].join(", ");
  return h("li", {}, renderStepLabel(step), stepConflicts[0]?.reference, stepConflicts.map(renderCandidate), " ",
    h("span.tag", {}, `${kinds}: ${VERDICT_LABELS[verdict]}`),
    reason && h("p.muted.small", {}, reason));
}

function renderReferenceStep({ id, claim, evidence, needs, confidence }) {
  const details = [evidence, needs.length > 0 && `needs ${needs.join(", ")}`, confidence && `${confidence} confidence`];
  return h("li", {}, renderStepLabel(id), claim, h("p.muted.small", {}, details.filter(Boolean).join(" · ")));
}

function renderRoundNote({ number, turns, attempts, conflicts, verdicts, changes, reference, answer }, nestedTurns) {
  const changeCount = changes.length ? formatCount(changes.length, "change") : "no change";
  const verdictItems = verdicts.map((verdict) => renderVerdict(verdict, conflicts));
  const turnSummary =
    `${formatCount(attempts.length, "attempt")} and the operator, in ${formatCount(turns.length, "turn")}`;
  const renderCollapsed = (summary, content) => h("details", {}, h("summary.muted", {}, summary), content);
  const renderList = (items) => h("div.stack", {}, h("ul", {}, items));
  return [
    h("header.row.round", {},
      h("h3", {}, `Round ${number}`),
      h("span.truncate", {}, answer),
      h("span.tag.align-end", { "--highlight": changes.length ? "var(--accent)" : null }, changeCount)),
    changes.length > 0 && h("ul", {}, changes.map(renderChange)),
    verdicts.length > 0 && renderCollapsed(formatCount(verdicts.length, "conflict"), renderList(verdictItems)),
    renderCollapsed("The reference after this round", renderList(reference.map(renderReferenceStep))),
    renderCollapsed(turnSummary, nestedTurns),
  ];
}

function renderRefinedNote({ method, stopped, answer }) {
  const stopReason = stopped === "settled" ? "It converged." : `It reached its limit on ${stopped}.`;
  return h("p.text", {}, h("b", {}, `Refined by ${method}`), h("span.muted", {}, ` ${stopReason} `), answer);
}
