// What this tab remembers across a reload. It goes when the tab closes.

// Stages of one API share an origin, and must not be sent each other's keys.
const PREFIX = `turnkeep ${location.pathname} `;

// Images can outgrow the storage's quota. They are then kept only while the page is open.
const tooLarge = new Map();

export function recall(name) {
  return tooLarge.get(name) ?? JSON.parse(sessionStorage.getItem(PREFIX + name));
}

export function remember(name, value) {
  forget(name);
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
    tooLarge.set(name, value);
  }
}

export function forget(name) {
  tooLarge.delete(name);
  sessionStorage.removeItem(PREFIX + name);
}

export function forgetAll() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith(PREFIX)) sessionStorage.removeItem(name);
  }
}
