// Markdown within a line: code, emphasis, links and images, in one pass and in linear time.

import { el } from "./dom.js";
import { image, link } from "./links.js";

// Bounds both the depth of the result and the search for a closing mark's partner.
const MOST_OPEN = 12;

const MARK =
  /\\[!-/:-@[-`{-~]|`+|\*+|_+|~+|!?\[|\]|<https?:\/\/[^\s<>]+>|https?:\/\/[^\s<>[\]`"\u3000-\u303f\uff00-\uff65]+/g;
const TARGET = /\(([^\s()]*(?:\([^\s()]*\)[^\s()]*){0,8})(?: "[^"\n]*")?\)/y;
const WORD = /[\p{L}\p{N}]/u;

/** The nodes and strings that `text` stands for. */
export function inline(text) {
  const out = [];
  const open = [];
  const closingTicks = tickFinder(text);
  let at = 0;

  const begin = (mark) => {
    if (open.push({ mark, index: out.push(mark) - 1 }) > MOST_OPEN) open.shift();
  };

  const code = (ticks) => {
    const end = closingTicks(ticks.length, at);
    if (end < 0) return out.push(ticks);
    const inner = text.slice(at, end);
    const isPadded = inner.length > 2 && inner.startsWith(" ") && inner.endsWith(" ");
    out.push(el("code", {}, isPadded ? inner.slice(1, -1) : inner));
    at = end + ticks.length;
  };

  const emphasis = (run) => {
    const [before, after] = [text[at - run.length - 1] ?? " ", text[at] ?? " "];
    if (run[0] === "~" ? run.length !== 2 : run.length > 3) return out.push(run);
    // snake_case and 2*3*4 are not emphasis.
    const glue = { _: WORD, "*": /\d/ }[run[0]];
    if (glue?.test(before) && glue.test(after)) return out.push(run);
    while (run && before.trim()) {
      const found = open.findLastIndex(({ mark }) => mark[0] === run[0]);
      if (found < 0 || (open[found].mark.length + run.length === 3 && WORD.test(after))) break;
      const [{ mark, index }] = open.splice(found);
      const width = Math.min(mark.length, run.length, 2);
      const children = out.splice(index).slice(1);
      if (mark.length > width) begin(mark.slice(width));
      out.push(el(run[0] === "~" ? "del" : width === 2 ? "strong" : "em", {}, joined(children)));
      run = run.slice(width);
    }
    return run && after.trim() ? begin(run) : out.push(run);
  };

  const bracket = () => {
    const found = open.findLastIndex(({ mark }) => mark.endsWith("["));
    if (found < 0) return out.push("]");
    TARGET.lastIndex = at;
    const target = TARGET.exec(text);
    const [{ mark, index }] = open.splice(found, target ? open.length : 1);
    if (!target) return out.push("]");
    at = TARGET.lastIndex;
    const label = el("span", {}, joined(out.splice(index).slice(1)));
    for (const inner of label.querySelectorAll("a")) inner.replaceWith(inner.textContent);
    out.push(mark === "[" ? link(target[1], label) : image(target[1], label.textContent));
  };

  const bareLink = (found) => {
    const trailing = found.includes("(") ? ".,;:!?'*_~" : ".,;:!?'*_~)";
    let end = found.length;
    while (trailing.includes(found[end - 1])) end--;
    at -= found.length - end;
    out.push(link(found.slice(0, end), found.slice(0, end)));
  };

  while (true) {
    MARK.lastIndex = at;
    const match = MARK.exec(text);
    out.push(text.slice(at, match?.index));
    if (!match) return joined(out);
    const [mark] = match;
    at = MARK.lastIndex;
    if (mark[0] === "\\") out.push(mark[1]);
    else if (mark[0] === "`") code(mark);
    else if (mark[0] === "<") out.push(link(mark.slice(1, -1), mark.slice(1, -1)));
    else if (mark[0] === "h") bareLink(mark);
    else if (mark === "]") bracket();
    else if (mark.endsWith("[")) begin(mark);
    else emphasis(mark);
  }
}

/** A function that finds the next run of so many backticks, and never looks at a run twice. */
function tickFinder(text) {
  const starts = new Map();
  for (const run of [...text.matchAll(/`+/g)].reverse()) {
    if (!starts.has(run[0].length)) starts.set(run[0].length, []);
    starts.get(run[0].length).push(run.index);
  }
  return (length, from) => {
    const left = starts.get(length) ?? [];
    while (left.at(-1) < from) left.pop();
    return left.at(-1) ?? -1;
  };
}

/** Neighbouring strings as one, since each would be a node to lay out. */
function joined(pieces) {
  const result = [];
  for (const piece of pieces) {
    if (typeof piece === "string" && typeof result.at(-1) === "string")
      result.push(result.pop() + piece);
    else result.push(piece);
  }
  return result;
}
