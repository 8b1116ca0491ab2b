// Which of the side panes are open. On a narrow screen, an open one takes the chat's place.

import { byId } from "./dom.js";

const TOGGLES = { sidebar: "show-sidebar", inspector: "show-inspector" };

// The same widths as in layout.css.
const PHONE = matchMedia("(max-width: 760px)");
const WIDE = matchMedia("(min-width: 1160px)");

export const isOpen = (pane) => !byId(pane).hidden;

/** `onOpen(pane)` is called when the user, or a wider window, opens one. */
export function setUpPanes(onOpen) {
  const fit = () => {
    set("sidebar", !PHONE.matches);
    set("inspector", WIDE.matches);
  };
  for (const [pane, toggle] of Object.entries(TOGGLES)) {
    const close = () => {
      set(pane, false);
      byId(toggle).focus();
    };
    byId(toggle).addEventListener("click", () => {
      set(pane, !byId(pane).checkVisibility());
      if (pane === "sidebar" && !WIDE.matches) set("inspector", false);
      if (!isOpen(pane)) return;
      byId(pane).focus();
      onOpen(pane);
    });
    byId(pane).querySelector(".close").addEventListener("click", close);
    byId(pane).addEventListener(
      "keydown",
      (event) => event.key === "Escape" && !WIDE.matches && close(),
    );
  }
  for (const width of [PHONE, WIDE]) {
    width.addEventListener("change", () => {
      fit();
      onOpen("inspector");
    });
  }
  byId("sidebar").addEventListener("click", (event) => {
    if (PHONE.matches && event.target.closest("a")) set("sidebar", false);
  });
  fit();
}

function set(pane, open) {
  byId(pane).hidden = !open;
  byId(TOGGLES[pane]).ariaExpanded = String(open);
}
