// The list of sessions, last active first.

import { linkTo } from "./address.js";
import { sessionPath } from "./api.js";
import { ask } from "./dialogs.js";
import { byId, el, reconcile } from "./dom.js";
import { count, when } from "./format.js";
import { showError } from "./notices.js";

const PAGE = 30;

export const titleOf = (session) => session.title || "Untitled";

export class SessionList {
  #api;
  #sessions = new Map();
  #cursor = null;
  #openId = null;

  constructor(api) {
    this.#api = api;
    byId("more-sessions").addEventListener("click", () => this.readMore());
  }

  async readMore() {
    try {
      const page = await this.#api.get("sessions", { limit: PAGE, cursor: this.#cursor });
      this.#cursor = page.next_cursor;
      byId("more-sessions").hidden = !page.next_cursor;
      this.put(...page.data.filter((session) => !this.#sessions.has(session.id)));
    } catch (error) {
      showError(error, () => this.readMore());
    }
  }

  /** Show sessions as they now are. The server's list may lag behind a write. */
  put(...sessions) {
    for (const session of sessions) this.#sessions.set(session.id, session);
    this.#draw();
  }

  mark(openId) {
    this.#openId = openId;
    this.#draw();
  }

  /** Ask for a new title. Resolves to the changed session, or to `null`. */
  async rename(session) {
    const field = el("input", {
      value: session.title,
      maxlength: 512,
      required: true,
      dir: "auto",
    });
    const asked = ask({
      title: "Rename session",
      body: el("label", {}, "Title", field),
      action: "Rename",
    });
    field.select();
    if (!(await asked)) return null;
    const changed = await this.#api.call("PATCH", sessionPath(session.id), { title: field.value });
    this.put(changed);
    return changed;
  }

  /** Ask first. Resolves to whether the session was deleted. */
  async delete(session) {
    const body = el(
      "p",
      {},
      `“${titleOf(session)}” and its ${count(session.rounds, "round")} will be gone for good.`,
    );
    if (!(await ask({ title: "Delete session?", body, action: "Delete", isDestructive: true })))
      return false;
    await this.#api.call("DELETE", sessionPath(session.id));
    this.#sessions.delete(session.id);
    this.#draw();
    return true;
  }

  #draw() {
    const sessions = [...this.#sessions.values()].sort((a, b) =>
      b.updated_at.localeCompare(a.updated_at),
    );
    const items = sessions.map((session) => ({
      key: JSON.stringify([session.id, session.title, session.updated_at]),
      build: () => rowOf(session),
      update: (row) => (row.firstChild.ariaCurrent = session.id === this.#openId ? "page" : null),
    }));
    reconcile(byId("session-list"), items);
  }
}

function rowOf(session) {
  const facts = el(
    "span.note",
    {},
    `${count(session.rounds, "round")} · ${when(session.updated_at)}`,
  );
  return el(
    "li",
    {},
    el("a", { href: linkTo(session.id) }, el("span", { dir: "auto" }, titleOf(session)), facts),
  );
}
