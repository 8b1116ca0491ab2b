// The part of a session's messages that has been read: always the newest, and older ones on demand.

import { sessionPath } from "./api.js";

const NEWEST = 20;
const OLDER = 100;

export class History {
  messages = [];
  #cursor = null;
  #api;
  #path;

  constructor(api, sessionId) {
    this.#api = api;
    this.#path = sessionPath(sessionId, "/messages");
  }

  get hasOlder() {
    return this.#cursor !== null;
  }

  get lastId() {
    return this.messages.at(-1)?.id;
  }

  /** Read the newest page. What was read before stays, if that page joins on to it. */
  async readNewest() {
    const known = new Map(this.messages.map((message) => [message.id, message]));
    const page = await this.#page(NEWEST);
    // Images cut a page short. It should still reach the last question, or what is on the screen.
    const reaches = (message) => (known.size ? known.has(message.id) : message.role === "user");
    while (page.next_cursor && page.data.length < NEWEST && !page.data.some(reaches)) {
      const older = await this.#page(NEWEST - page.data.length, page.next_cursor);
      [page.data, page.next_cursor] = [[...older.data, ...page.data], older.next_cursor];
    }
    const joint = this.messages.findIndex((message) => message.id === page.data[0]?.id);
    const joins = joint >= 0 && page.next_cursor !== null;
    // A message that is the same object as before is not drawn again.
    const fresh = page.data.map((message) =>
      JSON.stringify(known.get(message.id)) === JSON.stringify(message)
        ? known.get(message.id)
        : message,
    );
    this.messages = joins ? [...this.messages.slice(0, joint), ...fresh] : fresh;
    if (!joins) this.#cursor = page.next_cursor;
  }

  async readOlder() {
    const cursor = this.#cursor;
    const page = await this.#page(OLDER, cursor);
    if (cursor !== this.#cursor) return;
    this.messages = [...page.data, ...this.messages];
    this.#cursor = page.next_cursor;
  }

  /** All the messages from a round on, some of which may be on pages not yet read. */
  async fromRound(round) {
    while (this.hasOlder && (this.messages[0]?.round ?? round) >= round) await this.readOlder();
    return this.messages.filter((message) => message.round >= round);
  }

  dropFrom(round) {
    this.messages = this.messages.filter((message) => message.round < round);
  }

  async #page(limit, cursor) {
    const page = await this.#api.get(this.#path, { order: "desc", limit, cursor });
    page.data.reverse();
    return page;
  }
}
