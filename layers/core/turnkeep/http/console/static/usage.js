// The signed-in user's tokens, a bar a day.

import { byId, el, svg } from "./dom.js";
import { count, number } from "./format.js";

const DAYS = 14;
const DAY_MS = 86_400_000;
const [BAR, GAP, HEIGHT] = [14, 6, 56];

// A turn is counted within seconds on a local server, and within about a minute on AWS.
const LOOKS_MS = [0, 4000, 70_000];
let timers = [];

/** Draw the chart now, and again once the latest turn will have been counted. */
export function showUsage(api, me) {
  timers.forEach(clearTimeout);
  timers = LOOKS_MS.map((delay) => setTimeout(drawUsage, delay, api, me));
}

async function drawUsage(api, me) {
  // Usage is counted by the day in UTC.
  const days = Array.from({ length: DAYS }, (_, index) =>
    new Date(Date.now() - (DAYS - 1 - index) * DAY_MS).toISOString().slice(0, 10),
  );
  try {
    const report = await api.get("usage", { user: me.user, since: days[0], limit: 1 });
    byId("usage").replaceChildren(
      el(
        "p.figure",
        {},
        el("strong", {}, number(report.total_tokens)),
        ` tokens in ${count(report.turns, "turn")}`,
      ),
      chart(days, report.days),
      el(
        "p.legend.note",
        {},
        el("span.input", {}, `Input ${number(report.input_tokens)}`),
        el("span.output", {}, `Output ${number(report.output_tokens)}`),
        el("span", {}, `${DAYS} days`),
      ),
    );
  } catch (error) {
    byId("usage").replaceChildren(el("p.note", {}, error.message));
  }
}

function chart(days, used) {
  const most = Math.max(1, ...used.map((day) => day.total_tokens));
  const describe = (day) =>
    `${day.day}: ${count(day.total_tokens, "token")}, ${count(day.turns, "turn")}`;
  const bars = days.map((date, index) => {
    const day = used.find((other) => other.day === date);
    const box = (kind, height) =>
      svg("rect", {
        class: kind,
        x: index * (BAR + GAP),
        y: HEIGHT - height,
        width: BAR,
        height,
        rx: 2,
      });
    if (!day) return box("none", 2);
    const height = (tokens) => Math.max(2, (HEIGHT * tokens) / most);
    const title = svg("title", {}, describe(day));
    return svg(
      "g",
      {},
      title,
      box("output", height(day.total_tokens)),
      box("input", height(day.input_tokens)),
    );
  });
  const label = `Tokens by day. ${used.map(describe).join(". ") || "None."}`;
  return svg(
    "svg",
    { viewBox: `0 0 ${DAYS * (BAR + GAP) - GAP} ${HEIGHT}`, role: "img", "aria-label": label },
    bars,
  );
}
