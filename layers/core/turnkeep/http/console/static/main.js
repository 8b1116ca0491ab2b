// Signs in, then ties the page's parts to the session that the address names.

import { fromAddress, linkTo, replaceAddress } from "./address.js";
import { offerAgents } from "./agents.js";
import { newId, sessionPath } from "./api.js";
import { Composer } from "./composer.js";
import { excerptOf } from "./content.js";
import { drawContext, drawContextNote } from "./context.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { clearError, showError, showSpare } from "./notices.js";
import { isOpen, setUpPanes } from "./panes.js";
import { SessionList, titleOf } from "./sessions.js";
import { signIn, signOut } from "./signin.js";
import { nudgeOtherTabs, onPossibleChange } from "./tabs.js";
import { Transcript } from "./transcript.js";
import { showUsage } from "./usage.js";

// A link with a key, followed while the page is open, changes nothing but the address.
addEventListener("hashchange", () => fromAddress("key") !== null && location.reload());

const { api, me, agent } = await signIn();
const sessions = new SessionList(api);
const transcript = new Transcript();
const composer = new Composer({ onSend: send, onStop: () => conversation.stop() });
let conversation = null;
let isNew = true;

function openFromAddress() {
  const id = fromAddress("session");
  isNew = !id;
  conversation?.close();
  conversation = new Conversation(api, me, id || newId(), {
    draw,
    begin,
    settle,
    unlist: (gone) => sessions.drop(gone),
    drawSoon: () => transcript.drawSoon(),
    giveBack: (content) => composer.giveBack(content),
  });
  clearError();
  sessions.mark(id);
  transcript.show(conversation);
  composer.switchTo(id);
  composer.focus();
  drawContextNote("Reading…");
  if (id) conversation.open();
  else settle();
}

function send(content) {
  replaceAddress(conversation.id);
  sessions.mark(conversation.id);
  composer.switchTo(conversation.id);
  transcript.toEnd();
  conversation.send(content, byId("agent").value);
}

function draw() {
  const { session, isBusy, live, spare } = conversation;
  const unread = isBusy ? "Opening…" : "Not opened";
  const title = session ? titleOf(session) : isNew || live ? "New session" : unread;
  byId("title").textContent = title;
  document.title = `${title} · turnkeep`;
  byId("session-agent").textContent = session?.agent ?? "";
  byId("agent-choice").hidden = Boolean(session) || isBusy;
  byId("session-actions").hidden = !session || !me.manage;
  byId("empty").classList.toggle("unread", !session && !isNew);
  if (spare && !isBusy) sessions.put(spare);
  showSpare(isBusy ? null : spare);
  if (!session && !isNew && !isBusy) drawContextNote("");
  transcript.draw();
  composer.state = live ? "running" : isBusy ? "busy" : "idle";
}

/** List a new session while its first turn runs, before the server has a title for it. */
function begin(content) {
  sessions.put({
    id: conversation.id,
    title: excerptOf(content),
    rounds: 1,
    updated_at: new Date().toISOString(),
  });
}

function settle() {
  if (conversation.session) sessions.put(conversation.session);
  else isNew = true;
  draw();
  inspect();
}

/** Fill the inspector. It is never waited for, so a large window does not slow the chat. */
async function inspect() {
  const { session } = conversation;
  if (!isOpen("inspector")) return transcript.markWindow(0);
  if (!me.by_token) showUsage(api, me);
  if (!session)
    return drawContextNote("Once a session has begun, this shows what the model will see next.");
  try {
    const context = await api.get(sessionPath(session.id, "/context"));
    if (session === conversation.session) transcript.markWindow(drawContext(context, conversation));
  } catch (error) {
    if (session === conversation.session) drawContextNote(error.message);
  }
}

async function rename() {
  const changed = await sessions.rename(conversation.session);
  nudgeOtherTabs();
  if (changed?.id !== conversation.id) return;
  conversation.session.title = changed.title;
  draw();
}

async function remove() {
  if (!(await sessions.delete(conversation.session))) return;
  nudgeOtherTabs();
  location.replace(linkTo(null));
}

byId("app").hidden = false;
byId("who").textContent = me.user;
byId("tenant").textContent = `Tenant ${me.tenant}`;
byId("usage-section").hidden = me.by_token;
byId("rename").addEventListener("click", () => rename().catch(showError));
byId("delete").addEventListener("click", () => remove().catch(showError));
byId("sign-out").addEventListener("click", signOut);
byId("skip").addEventListener("click", () => byId("message").focus());
addEventListener("hashchange", openFromAddress);
setUpPanes((pane) => pane === "inspector" && inspect());
openFromAddress();
onPossibleChange(() => Promise.all([conversation.refresh(), sessions.refresh()]));
// One after the other, since on Lambda each request under way needs an instance of its own.
offerAgents(api, me, agent).then(() => sessions.readMore());
