// Who the console acts for: from a link, from this tab's memory, or from the form.

import { fromAddress, replaceAddress } from "./address.js";
import { Api } from "./api.js";
import { byId } from "./dom.js";
import { forget, forgetAll, recall, remember } from "./memory.js";

/** Resolves to `{api, me, agent}` once the server has accepted a key or a token. */
export async function signIn() {
  const form = byId("sign-in");
  let credentials = takeFromAddress() ?? recall("credentials");
  while (true) {
    try {
      if (credentials) return await enter(credentials);
    } catch (error) {
      byId("sign-in-error").textContent = error.message;
      for (const [name, value] of Object.entries(credentials))
        form.elements[name].value = value ?? "";
    }
    form.hidden = false;
    form.elements.secret.focus();
    credentials = await submitted(form);
  }
}

export function signOut() {
  forgetAll();
  replaceAddress(null);
  location.reload();
}

async function enter(credentials) {
  const api = new Api(credentials);
  const me = await api.get("me");
  // Drafts outlast an expired token, but are not for the next person.
  const owner = `${me.tenant}/${me.user}`;
  if (recall("owner") !== owner) forgetAll();
  remember("owner", owner);
  remember("credentials", credentials);
  api.onRefused = () => {
    // The caller first hands back what was typed. The form then says why it was refused.
    setTimeout(() => location.reload(), 100);
  };
  byId("sign-in").remove();
  return { api, me, agent: credentials.agent };
}

function takeFromAddress() {
  const [secret, user, agent] = ["key", "user", "agent"].map(fromAddress);
  if (secret === null) return null;
  replaceAddress(fromAddress("session"));
  forget("credentials");
  return { secret, user, agent };
}

function submitted(form) {
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(
        Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, value.trim()])),
      );
    };
  });
}
