// The choice of agent for a new session.

import { byId, el } from "./dom.js";
import { showError } from "./notices.js";

/** Offer the agents that `me` may use, with `preferred` chosen. */
export async function offerAgents(api, me, preferred) {
  const select = byId("agent");
  const offer = (names) => {
    const chosen = select.value || preferred || names[0];
    const all = [...new Set([...names, chosen])];
    select.replaceChildren(
      ...all.map((name) => el("option", { value: name, selected: name === chosen }, name)),
    );
  };
  offer(me.agents ?? ["default"]);
  if (me.agents) return;
  try {
    const names = [];
    let cursor = null;
    do {
      const page = await api.get("agents", { limit: 1000, cursor });
      names.push(...page.data.map((agent) => agent.name));
      cursor = page.next_cursor;
    } while (cursor);
    offer(names);
  } catch (error) {
    showError(error);
  }
}
