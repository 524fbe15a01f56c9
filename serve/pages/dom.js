// DOM construction and number formatting.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "circle", "rect", "text"]);
const PALETTE_SIZE = 8;

const getElement = (id) => document.getElementById(id);

/** Create an element from a selector of the form "tag.class.class", as hyperscript's `h` does.
 *  Attributes named `on…` are event listeners, and those named `--…` are CSS custom properties. */
function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  return setChildren(node, children);
}

/** Replace the children of `node`, and return it.
 *  Strings become text nodes, arrays are flattened, and null, false and "" are skipped. */
function setChildren(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}

const getPaletteColor = (index) => `var(--color-${index % PALETTE_SIZE})`;
const formatInteger = (value) => value.toLocaleString("en");
const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatSigned = (value) => (value > 0 ? "+" : "") + formatCompact(value);
const formatValue = (value) => (typeof value === "string" ? value : JSON.stringify(value));

/** Format `value` with about three significant digits, or as a dash if it is null. */
function formatCompact(value) {
  if (value == null) return "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e4) return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });
  if (magnitude >= 100) return formatInteger(Math.round(value));
  const rounded = Number(value.toPrecision(3));
  return (magnitude && magnitude < 1e-3 ? rounded.toExponential() : String(rounded)).replace(/^-/, "−");
}
