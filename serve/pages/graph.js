// The dependency graph of an episode's turns, drawn from left to right.

/** Sizes in pixels. `topMargin` leaves space for the edges that pass above a column. */
const GRAPH = { nodeHeight: 24, columnGap: 30, rowHeight: 32, characterWidth: 7.2, topMargin: 12 };

/** Return the graph's size and its `nodes` by turn index. Each turn is one column right of its rightmost parent. */
function computeGraphLayout(turns) {
  const columns = [];
  const nodes = new Map();
  for (const turn of turns) {
    const column = Math.max(-1, ...turn.after.map((index) => nodes.get(index)?.column ?? -1)) + 1;
    nodes.set(turn.index, { turn, column, label: `${turn.index + 1} ${turn.role}` });
    (columns[column] ??= []).push(nodes.get(turn.index));
  }
  const rowCount = Math.max(...columns.map((column) => column.length));
  let x = 1;
  for (const column of columns) {
    const width = 16 + GRAPH.characterWidth * Math.max(...column.map((node) => node.label.length));
    const top = GRAPH.topMargin + (GRAPH.rowHeight * (rowCount - column.length)) / 2;
    column.forEach((node, row) => {
      Object.assign(node, { x, width, y: top + row * GRAPH.rowHeight + GRAPH.nodeHeight / 2 });
    });
    x += width + GRAPH.columnGap;
  }
  return { nodes, width: x - GRAPH.columnGap + 1, height: GRAPH.topMargin + rowCount * GRAPH.rowHeight };
}

/** Return the SVG path from the node `source` to the node `target`. An edge that skips columns passes above them. */
function buildEdgePath(source, target) {
  const startX = source.x + source.width;
  const endX = target.x;
  if (target.column - source.column === 1) {
    const middleX = (startX + endX) / 2;
    return `M${startX},${source.y}C${middleX},${source.y} ${middleX},${target.y} ${endX},${target.y}`;
  }
  const topY = GRAPH.topMargin / 2 - 2;
  return [
    `M${startX},${source.y}`,
    `C${startX + 16},${source.y} ${startX + 8},${topY} ${startX + GRAPH.columnGap},${topY}`,
    `H${endX - GRAPH.columnGap}`,
    `C${endX - 8},${topY} ${endX - 16},${target.y} ${endX},${target.y}`,
  ].join("");
}

/** Render the graph of `turns`. A click on a node focuses that turn in `timeline`. */
function renderTurnGraph(turns, timeline) {
  const { nodes, width, height } = computeGraphLayout(turns);
  const renderIncomingEdges = (target) => target.turn.after
    .filter((index) => nodes.has(index))
    .map((index) => h("path", { d: buildEdgePath(nodes.get(index), target) }));
  const renderNode = ({ turn, label, x, y, width }) =>
    h("g", { "--role-color": timeline.getRoleColor(turn.role), onclick: () => timeline.getTurnNode(turn).focus() },
      h("rect", { x, y: y - GRAPH.nodeHeight / 2, width, height: GRAPH.nodeHeight, rx: GRAPH.nodeHeight / 2 }),
      h("text", { x: x + width / 2, y: y + 4, "text-anchor": "middle" }, label));
  return h("div.graph", {},
    h("svg", { width, height, role: "img", "aria-label": "Dependencies between turns" },
      [...nodes.values()].map(renderIncomingEdges),
      [...nodes.values()].map(renderNode)));
}
