// Questions that need an answer before anything else happens.

import { button, el } from "./dom.js";

/** Resolves to whether the user chose `action`. `body` is a node, which may be a field. */
export function ask({ title, body, action, isDestructive = false }) {
  const dialog = el(
    "dialog",
    { "aria-label": title },
    el(
      "form",
      { method: "dialog" },
      el("h2", {}, title),
      body,
      el(
        "div.buttons",
        {},
        button("Cancel", () => dialog.close()),
        el(isDestructive ? "button.danger" : "button.primary", { value: "yes" }, action),
      ),
    ),
  );
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    });
  });
}
