// Renders turns and tool calls, in the JSON format of `serve.serialization`.

/** Messages and bins with more characters than these limits start collapsed. */
const MAX_EXPANDED_MESSAGE_LENGTH = 240;
const MAX_EXPANDED_BIN_LENGTH = 600;
/** Matches the message with which MARS sends one bin of documents to System 1. */
const BIN_MESSAGE_PATTERN = /^Documents:\n(.*)\nPurpose: (.*)$/s;

function renderTurn(turn, roleColor) {
  const parentNumbers = turn.after.map((index) => index + 1).join(", ");
  const metadata = [
    `turn ${turn.index + 1}`,
    parentNumbers && `after ${parentNumbers}`,
    formatCount(turn.usage.reply, "token"),
  ];
  return h("article.card.turn", { "--role-color": roleColor, tabindex: -1 },
    h("header.row", {},
      h("b.role", {}, turn.role),
      h("span.muted.small.wide-only", {}, metadata.filter(Boolean).join(" · ")),
      turn.stop === "length" && h("span.tag", { "--highlight": "var(--negative)" }, "truncated"),
      turn.advantage != null && renderAdvantageTag(turn.advantage)),
    turn.message && renderInputMessage(turn.message),
    h("p.reply.text", {}, turn.prefill && h("span.muted", {}, turn.prefill), renderSampledText(turn)));
}

function renderInputMessage(message) {
  const [, documents, purpose] = message.match(BIN_MESSAGE_PATTERN) ?? [];
  if (documents != null) {
    return h("details.message", { open: documents.length <= MAX_EXPANDED_BIN_LENGTH },
      h("summary.truncate", {}, h("b", {}, "Bin"), ` for “${purpose}”`),
      h("div.scroll.text", {}, documents.split("\n").map((line) => h("p", {}, line))));
  }
  if (message.length <= MAX_EXPANDED_MESSAGE_LENGTH) return h("p.message.text", {}, message);
  return h("details.message", {},
    h("summary.truncate", {}, message.slice(0, MAX_EXPANDED_MESSAGE_LENGTH)),
    h("div.scroll.text", {}, message));
}

const getAdvantageColor = (advantage) => `var(--${advantage > 0 ? "positive" : advantage < 0 ? "negative" : "muted"})`;

function renderAdvantageTag(advantage) {
  return h("span.tag.align-end", { "--highlight": getAdvantageColor(advantage) },
    `advantage ${formatSigned(advantage)}`);
}

/** Render the turn's reply, highlighted if the turn has an advantage.
 *  If the turn has `token_spans`, the highlight of each token is stronger the lower its probability was. */
function renderSampledText(turn) {
  const tokens = turn.token_spans?.map(([text, logprob]) => {
    const probability = Math.exp(logprob);
    const selector = text.trim() || !text.includes("\n") ? "span.token" : "span.token.newline";
    const title = `probability ${formatCompact(probability)}`;
    return h(selector, { "--intensity": (1 - probability).toFixed(2), title }, text);
  });
  const content = tokens ?? (turn.text || h("i.muted", {}, "nothing"));
  return turn.advantage == null ? content : h("mark", { "--highlight": getAdvantageColor(turn.advantage) }, content);
}

function renderToolCall(call) {
  const isText = typeof call.result === "string";
  const resultSize = formatCount(call.result.length, isText ? "character" : "passage");
  return h("details.call", {},
    h("summary.truncate", {},
      h("b", {}, call.tool),
      h("span.muted.small", {}, ` ${resultSize}${call.cached ? ", cached" : ""} `),
      h("code", {}, Object.values(call.arguments).map(formatValue).join(" · "))),
    h("div.card.stack.scroll", {},
      renderFields(call.arguments),
      isText ? h("code.text", {}, call.result) : call.result.map(renderPassage)));
}

/** Render a passage. Its title becomes a link only if its id is an HTTP(S) URL, so never for `javascript:`. */
function renderPassage(passage) {
  const heading = passage.title || passage.id;
  const isUrl = /^https?:\/\//.test(passage.id);
  return h("div.passage", {},
    h("p.row", {},
      h("b.text", {}, isUrl ? h("a", { href: passage.id, target: "_blank", rel: "noreferrer" }, heading) : heading),
      h("span.muted.small.text", {}, passage.title && `${passage.id} · `, `score ${formatCompact(passage.score)}`)),
    h("p.text", {}, passage.text));
}

/** Render the properties of `object` as a description list. */
function renderFields(object) {
  const renderField = ([name, value]) => [h("dt.muted", {}, name), h("dd.text", {}, formatValue(value))];
  return h("dl", {}, Object.entries(object).map(renderField));
}
