// The page of `marl serve`. It sends a question to /v1/research, and renders each event as it arrives.

/** The built-in roles are listed first, so that they get the same colors as in the viewer. */
const roles = ["system1", "system2"];
/** The AbortController of the request in flight, or null. */
let activeRequest = null;

/** Yield the data of each server-sent event in `response`, parsed as JSON. */
async function* readServerSentEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const dataLines = [];
  let partialLine = "";
  while (true) {
    const chunk = await reader.read().catch(() => ({ done: true })); // The caller reports the missing answer.
    if (chunk.done) return;
    const lines = (partialLine + chunk.value).split(/\r?\n/);
    partialLine = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data:")) dataLines.push(line.slice("data:".length));
      else if (!line && dataLines.length) yield JSON.parse(dataLines.splice(0).join("\n"));
    }
  }
}

/** Stream an episode, call `onEvent` with each turn, tool call and note, and return the final `done` event. */
async function streamResearch(question, shouldRefine, signal, onEvent) {
  const response = await fetch(`${location.origin}/v1/research`, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ question, stream: true, ...(shouldRefine && { refine: { method: "marine" } }) }),
    signal,
  }).catch(() => {
    throw new Error("Cannot connect to the server. Check that marl serve is running, and ask again.");
  });
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server responded with status ${response.status}.`);
  }
  for await (const event of readServerSentEvents(response)) {
    if (event.type === "done") return event;
    if (event.type === "error") throw new Error(event.message);
    onEvent(event);
  }
  throw new Error("The connection closed before the answer arrived.");
}

function renderResult({ answer, sources, trace }, elapsedSeconds) {
  const tokenCount = trace.turns.reduce((sum, turn) => sum + turn.usage.reply, 0);
  const usage = [
    formatCount(trace.turns.length, "turn"),
    formatCount(tokenCount, "token"),
    `${elapsedSeconds.toFixed(1)} s`,
  ];
  return [
    h("h2.label", {}, "Answer"),
    h("div.card.stack", {},
      h("p.answer.text", {}, answer || h("i.muted", {}, "The team gave no answer.")),
      h("p.muted.small", {}, usage.join(" · ")),
      sources.length > 0 && h("details", { id: "sources" },
        h("summary", {}, formatCount(sources.length, "source")),
        h("div.stack.scroll", {}, sources.map(renderPassage)))),
  ];
}

/** Set `activeRequest`, and show the Stop button and the progress indicator only while there is one. */
function setActiveRequest(controller) {
  activeRequest = controller;
  getElement("ask").hidden = Boolean(activeRequest);
  getElement("stop").hidden = !activeRequest;
  getElement("progress").hidden = !activeRequest;
}

async function submitQuestion(submitEvent) {
  submitEvent.preventDefault();
  const question = getElement("question").value.trim();
  if (activeRequest) return;
  if (!question) return setChildren(getElement("result"), h("p.error", {}, "Type a question first."));
  const timeline = new Timeline(roles);
  const startTime = performance.now();
  setChildren(getElement("result"));
  setChildren(getElement("trace"), h("h2.label", {}, "Steps"), timeline.node);
  setActiveRequest(new AbortController());
  try {
    const onEvent = (event) => timeline.addEvents([event]);
    const result = await streamResearch(question, getElement("refine").checked, activeRequest.signal, onEvent);
    setChildren(getElement("result"), renderResult(result, (performance.now() - startTime) / 1000));
  } catch (error) {
    const wasAborted = activeRequest.signal.aborted;
    setChildren(getElement("result"), wasAborted ? h("p.muted", {}, "Stopped.") : h("p.error.text", {}, error.message));
  }
  if (!timeline.items.length) setChildren(getElement("trace"));
  setActiveRequest(null);
}

getElement("form").addEventListener("submit", submitQuestion);
// Stop replaces Ask at the same position, so it receives the second click of a double click on Ask.
getElement("stop").addEventListener("click", (event) => event.detail < 2 && activeRequest?.abort());
addEventListener("keydown", (event) => event.key === "Escape" && activeRequest?.abort());
getElement("question").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submitQuestion(event);
});
