// Knowing when to look for changes that were made elsewhere, without polling.

const channel = new BroadcastChannel(`turnkeep ${location.pathname}`);

/** Have this browser's other tabs look. They are told nothing, since they may be another user's. */
export function nudgeOtherTabs() {
  channel.postMessage(null);
}

/** Call `look` when another tab nudges this one, and when the user comes back to it. */
export function onPossibleChange(look) {
  let timer = null;
  // Coming back is several events at once.
  const soon = () => {
    clearTimeout(timer);
    if (!document.hidden) timer = setTimeout(look, 100);
  };
  channel.addEventListener("message", soon);
  document.addEventListener("visibilitychange", soon);
  addEventListener("focus", soon);
  addEventListener("online", soon);
}
