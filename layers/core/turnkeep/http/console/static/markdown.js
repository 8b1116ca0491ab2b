// Markdown's blocks: paragraphs, headings, code, quotes, lists and tables. HTML stays text.

import { el, reconcile } from "./dom.js";
import { inline } from "./inline.js";
import { copyButton, LONGEST_BLOCK, pieces, plainText } from "./text.js";

// With these, the work is at most a fixed multiple of a bounded text.
const MOST_CHARACTERS = 60_000;
const MOST_MARKS = 8000;
const MOST_DEPTH = 8;
const MOST_COLUMNS = 64;

const MARK = /[\r\n\u2028\u2029|*_~`[>]|[-+.)] /g;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;
const TASK = /^\[([ xX])\] /;

/** Show `text` in `parent`. As a text grows, only its last block is built again. */
export function drawMarkdown(parent, text) {
  const limit = affordable(text);
  const lines = text.slice(0, limit).split(/\r\n?|[\n\u2028\u2029]/);
  const items = blocks(lines, 0).map(({ start, end, build }) => ({
    key: `${start} ${lines.slice(start, end).join("\n")}`,
    // Only outermost blocks, since `auto` passes over the text of a child that has its own.
    build: () => Object.assign(build(), { dir: "auto" }),
  }));
  if (text.length > limit) {
    items.push({ key: text.length, build: () => plainText("p", text.slice(limit)) });
  }
  reconcile(parent, items);
}

/** How much of a text to read as Markdown. Each mark may become an element to lay out. */
function affordable(text) {
  const start = text.slice(0, MOST_CHARACTERS);
  let [marks, line] = [0, 0];
  for (const { 0: mark, index } of start.matchAll(MARK)) {
    if (index - line > LONGEST_BLOCK) return line;
    if (++marks > MOST_MARKS) return index;
    if (mark === "\n") line = index + 1;
  }
  return start.length - line > LONGEST_BLOCK ? line : start.length;
}

// Each kind of block takes the lines and a place. If one of its kind starts there, it returns
// where that ends and how to build it.
const KINDS = [fence, heading, rule, quote, list, table];

function blocks(lines, depth) {
  const found = [];
  let paragraph = null;
  for (let at = 0; at < lines.length;) {
    const block = blockAt(lines, at, depth);
    if (block || !lines[at].trim()) {
      paragraph = null;
      if (block) found.push({ start: at, ...block });
    } else if (paragraph && (paragraph.size += lines[at].length + 1) <= LONGEST_BLOCK) {
      paragraph.end++;
    } else {
      const own = { start: at, end: at + 1, size: lines[at].length };
      own.build = () => el("p", {}, inline(lines.slice(own.start, own.end).join("\n").trim()));
      found.push((paragraph = own));
    }
    at = block?.end ?? at + 1;
  }
  return found;
}

function blockAt(lines, at, depth) {
  for (const kind of depth < MOST_DEPTH ? KINDS : []) {
    const block = kind(lines, at, depth);
    if (block) return block;
  }
  return null;
}

function nested(lines, depth) {
  return blocks(lines, depth + 1).map((block) => block.build());
}

function endOf(lines, from, belongs) {
  while (from < lines.length && belongs(lines[from])) from++;
  return from;
}

const indentOf = (line) => line.length - line.trimStart().length;
const outdent = (line, width) => line.slice(Math.min(width, indentOf(line)));

function fence(lines, at) {
  const [, indent, marks, language] = FENCE.exec(lines[at]) ?? [];
  if (!marks) return null;
  const closes = (line) => line.trim().startsWith(marks) && /^(`+|~+)$/.test(line.trim());
  const last = endOf(lines, at + 1, (line) => !closes(line));
  const build = () => {
    const code = lines
      .slice(at + 1, last)
      .map((line) => outdent(line, indent.length))
      .join("\n");
    return el(
      "figure.code",
      {},
      el(
        "figcaption",
        {},
        el("span", {}, language.trim()),
        copyButton("Copy code", () => code),
      ),
      el("pre", { tabindex: 0 }, el("code", {}, pieces(code))),
    );
  };
  return { end: last + 1, build };
}

function heading(lines, at) {
  const [, marks, text] = HEADING.exec(lines[at]) ?? [];
  // The page's own headings are the first two levels.
  const build = () => el(`h${Math.min(marks.length + 2, 6)}`, {}, inline(text));
  return marks && { end: at + 1, build };
}

function rule(lines, at) {
  return (
    /^(-{3,}|\*{3,}|_{3,})$/.test(lines[at].replaceAll(" ", "")) && {
      end: at + 1,
      build: () => el("hr"),
    }
  );
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  const inner = () => lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return end > at && { end, build: () => el("blockquote", {}, nested(inner(), depth)) };
}

function list(lines, at, depth) {
  const first = ITEM.exec(lines[at]);
  if (!first) return null;
  const isNumbered = (item) => item[2].length > 1;
  // Models indent by two, three or four spaces, whatever the width of the marker.
  const isInside = (line) =>
    !line.trim() || line[0] === "\t" || indentOf(line) >= first[1].length + 2;
  const items = [];
  let end = at;
  for (
    let item = first;
    item && isNumbered(item) === isNumbered(first);
    item = ITEM.exec(lines[end] ?? "")
  ) {
    const start = end;
    end = endOf(lines, start + 1, isInside);
    const rest = lines
      .slice(start + 1, end)
      .map((line) => outdent(line, line[0] === "\t" ? 1 : item[0].length));
    items.push([lines[start].slice(item[0].length).replace(TASK, tick), ...rest]);
    if (end < lines.length && rule(lines, end)) break;
  }
  const build = () => {
    const children = items.map((item) => el("li", {}, nested(item, depth)));
    return isNumbered(first)
      ? el("ol", { start: parseInt(first[2], 10) }, children)
      : el("ul", {}, children);
  };
  return { end, build };
}

const tick = (_, mark) => (mark === " " ? "☐ " : "☑ ");

function table(lines, at) {
  if (!lines[at].includes("|") || !lines[at + 1]?.includes("-")) return null;
  const [head, rules] = [cellsOf(lines[at]), cellsOf(lines[at + 1])];
  const fits = head.length === rules.length && head.length <= MOST_COLUMNS;
  if (!fits || !rules.every((cell) => /^:?-+:?$/.test(cell))) return null;
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const aligns = rules.map((cell) =>
    !cell.endsWith(":") ? "" : cell[0] === ":" ? ".center" : ".right",
  );
  const row = (tag, cells) => {
    // A stray `|` makes too many cells. What they hold is kept, in the last.
    const kept = [...cells.slice(0, head.length - 1), cells.slice(head.length - 1).join(" | ")];
    return el(
      "tr",
      {},
      kept.map((cell, column) => el(tag + aligns[column], {}, inline(cell))),
    );
  };
  const build = () => {
    const body = lines.slice(at + 2, end).map((line) => row("td", cellsOf(line)));
    const whole = el("table", {}, el("thead", {}, row("th", head)), el("tbody", {}, body));
    return el("div.table", { tabindex: 0 }, whole);
  };
  return { end, build };
}

function cellsOf(line) {
  const cells = line
    .trim()
    .replace(/^\||(?<!\\)\|$/g, "")
    .split(/(?<!\\)\|/);
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}
