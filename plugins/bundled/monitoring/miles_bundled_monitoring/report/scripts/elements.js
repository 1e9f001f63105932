// Making elements and writing numbers. Text enters the page only as text nodes and titles, never as markup.

const UNPRINTABLE = /[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\p{Cs}]/gu;
const RUN_COLOURS = ["#2f6fed", "#e8710a", "#12a06b", "#c2409b", "#8a63e8", "#0aa2c0", "#b08900", "#d64545"];

/** Control characters are spelt out, so that they can neither hide nor reorder the text around them. */
function printable(text) {
  return String(text).replace(UNPRINTABLE, (found) => "\\u" + found.charCodeAt(0).toString(16).padStart(4, "0"));
}

function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  for (const child of children.flat(Infinity)) {
    if (child !== null && child !== undefined && child !== false) {
      node.append(child instanceof Node ? child : printable(child));
    }
  }
  return node;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const replace = (node, ...children) => node.replaceChildren(filled(new DocumentFragment(), {}, children));
const folded = (title, ...content) => html("details", {}, html("summary", {}, title), content);
const labelled = (text, control) => html("label", {}, `${text} `, control);
// The line breaks keep a search from joining the end of one item to the start of the next.
const keys = (...items) => html("div", { class: "keys" }, items.flat().map((item) => item && [item, "\n"]));
const anchor = (title) => title.toLowerCase().replaceAll(" ", "-");
const byName = new Intl.Collator("en", { numeric: true }).compare;
const swatch = (colour) => html("i", { class: "swatch", style: `background:${colour}` });
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const sum = (values) => values.reduce((total, value) => total + value, 0);

function button(content, label, act, attributes = {}) {
  const node = html("button", { type: "button", title: label, "aria-label": label, ...attributes }, content);
  node.addEventListener("click", act);
  return node;
}

function sectionView(title, content) {
  return content && html("section", { id: anchor(title) }, html("h2", {}, title), content);
}

function runColour(index) {
  return RUN_COLOURS[index] ?? `hsl(${(index * 137) % 360} 55% 50%)`;
}

function number(value, digits = 3) {
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e7)) return Number(value.toPrecision(digits)).toExponential();
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return Number(value.toPrecision(digits)).toLocaleString("en", { maximumFractionDigits: 12 });
}

/** Writes every digit that the page holds. */
function exact(value) {
  if (value === null) return "not finite";
  return value !== 0 && Math.abs(value) < 1e-4 ? value.toExponential() : String(value);
}

const stepsText = (first, last) => (first === last ? `step ${first}` : `steps ${first}–${last}`);

function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000, 2)} ms`;
  if (seconds < 120) return `${number(seconds)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${number(seconds / 3600)} h`;
}

function table(head, rows) {
  const cells = (tag, row) => html("tr", {}, row.map((cell) => html(tag, {}, cell)));
  const body = html("tbody", {}, rows.map((row) => cells("td", row)));
  return html("div", { class: "card wide" }, html("table", {}, html("thead", {}, cells("th", head)), body));
}
