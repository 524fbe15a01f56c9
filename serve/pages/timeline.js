// Lays out an episode's events (turns, tool calls and notes) in reading order.

class Timeline {
  /** Create an empty timeline. A role's index in `roles` selects its color, and unknown roles are appended. */
  constructor(roles) {
    this.roles = roles;
    this.node = h("div.stack");
    /** Each item has an `event`, its `node`, and the `turnIndex` of the turn that it is or follows. */
    this.items = [];
    this.latestTurnIndex = -1;
    /** Whether any turn is nested inside a note. */
    this.hasNestedTurns = false;
  }

  getRoleColor(role) {
    if (!this.roles.includes(role)) this.roles.push(role);
    return getPaletteColor(this.roles.indexOf(role));
  }

  getTurnNode(turn) {
    return this.items.find((item) => item.event === turn).node;
  }

  /** Insert `events` in order of turn index, update the DOM and return this timeline. */
  addEvents(events) {
    const previousItems = [...this.items];
    for (const event of events) {
      const item = { event, ...this.createItem(event) };
      this.items.splice(this.items.findLastIndex((other) => other.turnIndex <= item.turnIndex) + 1, 0, item);
    }
    // Append if possible. A full render resets scroll positions, and would take quadratic time over a streamed episode.
    const reusedCount = previousItems.every((item, index) => item === this.items[index]) ? previousItems.length : 0;
    if (!reusedCount) setChildren(this.node);
    appendRows(this.node, this.items, reusedCount);
    return this;
  }

  createItem(event) {
    if (event.type === "turn") return this.createTurnItem(event);
    return event.type === "call" ? this.createCallItem(event) : this.createNoteItem(event);
  }

  createTurnItem(turn) {
    this.latestTurnIndex = turn.index;
    return { turnIndex: turn.index, node: renderTurn(turn, this.getRoleColor(turn.role)) };
  }

  /** Create the item of a tool call, and infer which turn made it, since the call does not record that.
   *  The candidates are the role's turns that contain the call's first argument, narrowed to those that also contain
   *  the tool's name if any does. The call follows the first candidate that has no identical call yet, else the last
   *  candidate, else the latest turn. */
  createCallItem(call) {
    const argument = formatValue(Object.values(call.arguments)[0] ?? call.tool);
    const argumentForms = [argument, JSON.stringify(argument).slice(1, -1)];
    const callKey = JSON.stringify([call.tool, call.arguments]);
    const usedTurns = new Set(this.items.filter((item) => item.callKey === callKey).map((item) => item.turnIndex));
    const argumentMatches = this.items.filter(({ event }) =>
      event.type === "turn" && event.role === call.role && argumentForms.some((form) => event.text.includes(form)));
    const toolNameMatches = argumentMatches.filter(({ event }) =>
      (event.prefill + event.text).toLowerCase().includes(call.tool));
    const candidates = toolNameMatches.length ? toolNameMatches : argumentMatches;
    const caller = candidates.find((item) => !usedTurns.has(item.turnIndex)) ?? candidates.at(-1);
    return { turnIndex: caller?.turnIndex ?? this.latestTurnIndex, callKey, node: renderToolCall(call) };
  }

  /** Create the item of a note. The turns of an attempt or a round move inside it, because the turns of concurrent
   *  attempts arrive interleaved. */
  createNoteItem(note) {
    const nestedTurns = new Set(findNoteType(note)?.nestsTurns ? note.turns : []);
    const nestedItems = this.items.filter((item) => nestedTurns.has(item.turnIndex));
    this.items = this.items.filter((item) => !nestedTurns.has(item.turnIndex));
    this.hasNestedTurns ||= nestedItems.length > 0;
    const node = renderNote(note, appendRows(h("div.stack"), nestedItems));
    return { turnIndex: nestedItems.at(-1)?.turnIndex ?? this.latestTurnIndex, node };
  }
}

/** Append `items`, from `startIndex` on, to `container`, and return it.
 *  Consecutive turns with the same parents, such as System 1's bins, share a row. */
function appendRows(container, items, startIndex = 0) {
  for (let index = startIndex; index < items.length; index++) {
    const { event, node } = items[index];
    const previous = items[index - 1]?.event;
    const isSibling =
      event.type === "turn" && previous?.type === "turn" && String(previous.after) === String(event.after);
    if (isSibling) container.lastChild.append(node);
    else container.append(h("div.event-row", {}, node));
  }
  return container;
}
