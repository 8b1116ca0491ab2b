// What this tab remembers across a reload. It goes when the tab closes.

// Stages of one API share an origin, and must not be sent each other's keys.
const PREFIX = `turnkeep ${location.pathname} `;

export function recall(name) {
  return JSON.parse(sessionStorage.getItem(PREFIX + name));
}

export function remember(name, value) {
  forget(name);
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    // Images can outgrow the quota. They are then kept only while the page is open.
    if (error.name !== "QuotaExceededError") throw error;
  }
}

export function forget(name) {
  sessionStorage.removeItem(PREFIX + name);
}

export function forgetAll() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  }
}
