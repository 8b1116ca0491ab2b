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
    if ((await api.get(sessionPath(spare.id))).updated_at !== spare.updated_at) return false;
    await api.call("DELETE", sessionPath(spare.id));
    return true;
  } catch (error) {
    return error.code === "not_found";
  }
}

/** Give a session back its rounds from `round` on. Only an API key may add a model's words. */
export async function restoreFromSpare(api, spare, sessionId, round) {
  const history = new History(api, spare.id);
  await history.readNewest();
  const messages = await history.fromRound(round);
  if ((await api.get(sessionPath(sessionId))).rounds !== round - 1) return false;
  await api.call("POST", sessionPath(sessionId, "/messages"), { messages });
  return true;
}
