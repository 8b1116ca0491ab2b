// The part of the address after `#`, which a browser never sends to the server.

export function fromAddress(name) {
  // A key may hold a `+`, which a query string would read as a space.
  return new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get(name);
}

export function linkTo(sessionId) {
  return sessionId ? `#session=${encodeURIComponent(sessionId)}` : "#";
}

/** Rewrite the address and its entry in the history, without going anywhere. */
export function replaceAddress(sessionId) {
  history.replaceState(null, "", sessionId ? linkTo(sessionId) : location.pathname);
}
