// A copy of a session, which the server holds while rounds of the original are being replaced.
// To replace is to rewind and then send, and the model or this tab may fail between the two.

import { sessionPath } from "./api.js";
import { History } from "./history.js";
import { titleOf } from "./sessions.js";

// Leaves room for the prefix in a title of 512 characters.
const TITLE_CHARACTERS = 480;

/** Resolves to the copy, a Session. */
export async function makeSpare(api, session) {
  const copy = await api.call("POST", sessionPath(session.id, "/fork"), {});
  const title = `Earlier: ${[...titleOf(session)].slice(0, TITLE_CHARACTERS).join("")}`;
  return api.call("PATCH", sessionPath(copy.id), { title }).catch(() => copy);
}

/** Delete the copy, unless someone has since used it. Resolves to whether it is gone. */
export async function discardSpare(api, spare) {
  try {
    if (!(await isUntouched(api, spare))) return false;
    await api.call("DELETE", sessionPath(spare.id));
    return true;
  } catch (error) {
    return error.code === "not_found";
  }
}

/**
 * Give a session back its `title` and its rounds from `round` on, unless it or the copy has been
 * used since. Resolves to whether it did.
 */
export async function restoreFromSpare(api, me, id, { spare, round, title }) {
  if (!(await isUntouched(api, spare))) return false;
  const now = await api.get(sessionPath(id));
  if (now.rounds !== round - 1 || now.active_turn_id) return false;
  if (!me.by_token) {
    const history = new History(api, spare.id);
    await history.readNewest();
    const messages = await history.fromRound(round);
    await api.call("POST", sessionPath(id, "/messages"), { messages });
    return true;
  }
  // A token may not add a model's words, but it may fork the copy into the session's place.
  await api.call("DELETE", sessionPath(id));
  await api.call("POST", sessionPath(spare.id, "/fork"), { id });
  const untitled = await api.call("PATCH", sessionPath(id), { title: null });
  if (untitled.title !== title) await api.call("PATCH", sessionPath(id), { title });
  return true;
}

async function isUntouched(api, spare) {
  return (await api.get(sessionPath(spare.id))).updated_at === spare.updated_at;
}
