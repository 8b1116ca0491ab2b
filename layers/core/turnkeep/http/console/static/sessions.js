// The list of sessions, last active first.

import { linkTo } from "./address.js";
import { sessionPath } from "./api.js";
import { ask } from "./dialogs.js";
import { byId, el, reconcile } from "./dom.js";
import { count, when } from "./format.js";
import { showError } from "./notices.js";

const PAGE = 30;

// The server's list may lag behind a write, so for this long what the tab itself saw counts.
const LAG_MS = 5000;

export const titleOf = (session) => session.title?.trim() || "Untitled";

export class SessionList {
  #api;
  #sessions = new Map();
  #seenAt = new Map();
  #cursor = null;
  #openId = null;

  constructor(api) {
    this.#api = api;
    byId("more-sessions").addEventListener("click", () => this.readMore());
  }

  async readMore() {
    await this.#read(this.#cursor).catch((error) => showError(error, () => this.readMore()));
  }

  /** Take in what has changed elsewhere. Nobody asked for it, so a failure is not shown. */
  async refresh() {
    await this.#read(null).catch(() => {});
  }

  /** Show a session as it now is. */
  put(session) {
    this.#sessions.set(session.id, session);
    this.#seenAt.set(session.id, Date.now());
    this.#draw();
  }

  /** Stop showing a session that is gone. */
  drop(id) {
    this.#sessions.delete(id);
    this.#seenAt.set(id, Date.now());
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
    await this.#api.call("DELETE", sessionPath(session.id)).catch((error) => {
      if (error.code !== "not_found") throw error;
    });
    this.drop(session.id);
    return true;
  }

  async #read(cursor) {
    const page = await this.#api.get("sessions", { limit: PAGE, cursor });
    const isStale = (id) => Date.now() - (this.#seenAt.get(id) ?? 0) > LAG_MS;
    if (cursor === null) {
      // The first page has every session that is newer than its last.
      const oldest = page.next_cursor ? page.data.at(-1)?.updated_at : "";
      for (const { id, updated_at } of this.#sessions.values())
        if (updated_at > oldest && isStale(id)) this.#sessions.delete(id);
    }
    for (const session of page.data) {
      const isNewer = session.updated_at > this.#sessions.get(session.id)?.updated_at;
      if (isNewer || isStale(session.id)) this.#sessions.set(session.id, session);
    }
    if (cursor === this.#cursor) {
      this.#cursor = page.next_cursor;
      byId("more-sessions").hidden = !page.next_cursor;
    }
    this.#draw();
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
