// Plain text of any length, and copying it.

import { button, el, icon, iconButton } from "./dom.js";
import { count } from "./format.js";
import { announce, showError } from "./notices.js";

// Laying out megabytes at once would freeze the page.
const FIRST_CHARACTERS = 10_000;
const MORE_CHARACTERS = 100_000;

/** Laying out one block can take a browser time that grows with the square of its length. */
export const LONGEST_BLOCK = 4000;

// So much text, ending where it shows least: at the end, a line break, a space, or anywhere.
const PIECE = new RegExp(
  ["$", "\n", " ", ""].map((end) => `[^]{1,${LONGEST_BLOCK}}${end}`).join("|"),
  "gu",
);

/** `text` as blocks that are each quick to lay out. */
export function pieces(text) {
  return (text.match(PIECE) ?? []).map((piece) => el("span.piece", {}, piece));
}

/** An element that holds `text` as it is, with a button for the rest of a long one. */
export function plainText(selector, text) {
  const node = el(selector, { dir: "auto" });
  let shown = 0;
  const extend = (characters) => {
    const splitsPair = text.codePointAt(shown + characters - 1) > 0xffff;
    more.before(...pieces(text.slice(shown, (shown += characters + splitsPair))));
    more.textContent = `Show more (${count(text.length - shown, "character")} left)`;
    if (shown >= text.length) more.remove();
  };
  const more = button("", () => extend(MORE_CHARACTERS), "button.quiet");
  node.append(more);
  extend(FIRST_CHARACTERS);
  return node;
}

/** A button that copies `textOf()`. A plain-HTTP page has no clipboard, and gets no button. */
export function copyButton(label, textOf) {
  if (!navigator.clipboard) return null;
  const copied = () => {
    node.replaceChildren(icon("check"));
    announce("Copied.");
    setTimeout(() => node.replaceChildren(icon("copy")), 1500);
  };
  const node = iconButton("copy", label, () =>
    navigator.clipboard.writeText(textOf()).then(copied, showError),
  );
  return node;
}
