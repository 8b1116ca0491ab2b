// Rewriting a message that was sent.

import { isSendKey } from "./composer.js";
import { contentOf, mediaOf, mediaRow, textOf } from "./content.js";
import { button, el } from "./dom.js";
import { count } from "./format.js";

/**
 * Cover a `message` node with a form. `onSend(content, inFork)` resolves to whether it was sent.
 * Where `laterRounds` would be lost, Enter sends in a fork.
 */
export function openEditor(message, content, laterRounds, onSend) {
  const opener = document.activeElement;
  const close = () => {
    form.remove();
    opener.focus();
  };
  const send = async (inFork) => {
    const edited = contentOf(box.value, mediaOf(content));
    if (!(box.value.trim() || mediaOf(content).length) || form.disabled) return;
    form.disabled = true;
    const isSent = await onSend(edited, inFork);
    form.disabled = false;
    if (isSent) close();
    else box.focus();
  };
  const onkeydown = (event) => {
    if (event.key === "Escape" && !event.isComposing) close();
    if (!isSendKey(event)) return;
    event.preventDefault();
    send(laterRounds > 0);
  };
  const box = el(
    "textarea",
    { "aria-label": "Edited message", dir: "auto", rows: 3, onkeydown },
    textOf(content),
  );
  const choices = laterRounds
    ? [
        button(`Replace, and drop ${count(laterRounds, "later round")}`, () => send(false)),
        button("Send in a fork", () => send(true), "button.primary"),
      ]
    : [
        button("Send in a fork", () => send(true)),
        button("Replace", () => send(false), "button.primary"),
      ];
  const form = el(
    "fieldset.editor",
    {},
    mediaRow(content),
    box,
    el("div.buttons", {}, button("Cancel", close), choices),
  );
  message.append(form);
  form.scrollIntoView({ block: "nearest" });
  box.focus();
  box.setSelectionRange(box.value.length, box.value.length);
}
