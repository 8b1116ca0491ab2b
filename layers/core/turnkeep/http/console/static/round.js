// One round on the page: the user's message, and all that answers it.

import { callNode, pendingNode } from "./calls.js";
import { mediaOf, mediaRow, textOf } from "./content.js";
import { button, el, iconButton, reconcile } from "./dom.js";
import { openEditor } from "./editor.js";
import { number, when } from "./format.js";
import { drawMarkdown } from "./markdown.js";
import { copyButton, plainText } from "./text.js";

/**
 * Draw `round` (`{number, messages, isLast, live, pending}`) in `node`.
 * Its buttons call on `conversation`.
 */
export function drawRound(node, round, conversation) {
  const { messages, live, pending } = round;
  const results = pairResults(messages);
  const paired = new Set(results.values());
  const items = messages.flatMap((message, index) => {
    if (message.role === "user")
      return { key: message, build: () => userNode(message, round, conversation) };
    if (message.role === "assistant") return replyItems(message, index, results, round);
    if (message.role !== "tool")
      return { key: message, build: () => plainText("p.note", textOf(message.content)) };
    return paired.has(message) ? [] : { key: message, build: () => callNode(null, message) };
  });
  if (!messages.length) {
    const build = () => el("p.note", {}, "A message that was sent elsewhere is being answered.");
    items.push({ key: "elsewhere", build });
  }
  for (const call of pending) {
    const build = () => pendingNode(call, conversation.me, (result) => conversation.answer(result));
    items.push({ key: call.id, build });
  }
  if (live) {
    const label = live.isReconnecting ? "Connection lost. Reconnecting…" : "";
    items.push({ key: `working ${label}`, build: () => el("p.working", {}, label) });
  } else if (pending.length) {
    items.push({
      key: "cancel",
      build: () => button("Cancel this turn", () => conversation.stop(), "button.quiet.cancel"),
    });
  } else {
    const key = `footer ${round.isLast} ${messages.length} ${messages.at(-1).id}`;
    items.push({ key, build: () => footer(round, conversation) });
  }
  reconcile(node, items);
}

/** Each call's result. Models repeat ids, so a result goes to the first such call that has none. */
function pairResults(messages) {
  const results = new Map();
  let open = [];
  for (const message of messages) {
    if (message.role === "assistant") open = [...(message.tool_calls ?? [])];
    if (message.role !== "tool") continue;
    const found = open.findIndex((call) => (call.id ?? "") === (message.tool_call_id ?? ""));
    if (found >= 0) results.set(open.splice(found, 1)[0], message);
  }
  return results;
}

function userNode(message, round, conversation) {
  const text = textOf(message.content);
  const edit = () => {
    const seen = conversation.history.lastId;
    const send = (content, inFork) =>
      conversation.redo(round.number, { message, content, inFork, seen });
    openEditor(node, message.content, conversation.session.rounds - round.number, send);
  };
  const node = el(
    "article.user",
    { "aria-label": "You" },
    message.id &&
      conversation.me.manage &&
      el("div.actions.idle-only", {}, iconButton("edit", "Edit", edit)),
    el("div.bubble", {}, mediaRow(message.content), text && plainText("p", text)),
  );
  return node;
}

function replyItems(message, index, results, { live, pending }) {
  const text = textOf(message.content) || message.refusal;
  const items = [];
  if (message.reasoning && !message.id) {
    items.push({
      key: `reasoning ${index}`,
      build: () => el("details.reasoning", {}, el("summary", {}, "Reasoning"), el("p")),
      update: (node) => (node.lastChild.textContent = message.reasoning),
    });
  }
  if (text) {
    items.push({
      key: `text ${index}`,
      build: () => el("article.reply", { "aria-label": "Assistant" }),
      update: (node) => drawMarkdown(node, text),
    });
  }
  if (mediaOf(message.content).length)
    items.push({ key: message, build: () => mediaRow(message.content) });
  for (const [place, call] of (message.tool_calls ?? []).entries()) {
    const result = results.get(call);
    // A call that waits is drawn from `pending`, so that an answer is for exactly what is shown.
    if (!result && pending.length) continue;
    const key = `call ${index} ${place} ${message.id} ${result?.id ?? Boolean(live)}`;
    items.push({ key, build: () => callNode(call, result, Boolean(live)) });
  }
  return items;
}

function footer({ number: round, messages, isLast }, conversation) {
  const replies = messages.filter((message) => message.role === "assistant");
  const reply = () =>
    replies
      .map((message) => textOf(message.content))
      .filter(Boolean)
      .join("\n\n");
  const changes = [
    isLast && round > 0 && iconButton("regenerate", "Regenerate", () => conversation.redo(round)),
    iconButton("fork", "Fork from here", () => conversation.fork(round)),
  ];
  const time = messages.at(-1).created_at;
  return el(
    "footer.actions",
    {},
    replies.length > 0 && copyButton("Copy reply", reply),
    conversation.me.manage && el("span.idle-only", {}, changes),
    el(
      "span.note",
      {},
      replies.length === 0 && "No reply · ",
      round > 0 && `Round ${number(round)} · `,
      el("time", { datetime: time }, when(time)),
    ),
  );
}
