// The open session, and all that can be done to it.

import { linkTo } from "./address.js";
import { ApiError, newId, sessionPath } from "./api.js";
import { follow, isOutcomeUnknown } from "./follow.js";
import { History } from "./history.js";
import { LiveTurn } from "./live.js";
import { forget, recall, remember } from "./memory.js";
import { announceTurn, clearError, showError } from "./notices.js";
import { discardSpare, makeSpare, restoreFromSpare } from "./spare.js";
import { nudgeOtherTabs } from "./tabs.js";

const WATCH_MS = 3000;

export class Conversation {
  /** The Session, once the server has one. */
  session = null;
  /** The turn that runs. */
  live = null;
  /** The Turn that waits for answers. */
  waiting = null;
  /** The copy that has what the last action set out to replace, if that did not go through. */
  spare = null;

  #api;
  #view;
  #closed = new AbortController();
  #isWorking = false;
  // A send that may or may not have arrived. The same message goes again under the same key.
  #unsure = null;

  /**
   * `view` has `draw`, `drawSoon`, `giveBack`, `begin` (a first message has made the session),
   * `settle` (the session has been read) and `unlist` (a session is gone).
   */
  constructor(api, me, id, view) {
    Object.assign(this, { me, id, history: new History(api, id) });
    this.#api = api;
    this.#view = (name, ...values) => this.#closed.signal.aborted || view[name](...values);
  }

  get isBusy() {
    return this.#isWorking;
  }

  /** Read the session, and pick up the turn that this tab or anyone else left running. */
  open() {
    return this.#work(
      async () => {
        const sent = recall(this.#outbox);
        await this.#read().catch((error) => {
          if (!sent || error.code !== "not_found") throw error;
        });
        if (sent) await this.#deliver(sent);
        else await this.#pickUp();
      },
      () => this.open(),
    );
  }

  /** Open the session again if it has changed elsewhere. */
  async refresh() {
    const seen = this.session;
    if (!seen || this.#isWorking) return;
    const now = await this.#api.get(this.#path()).catch((error) => (error.retryable ? seen : {}));
    const isSame = now.updated_at === seen.updated_at && now.active_turn_id === seen.active_turn_id;
    if (!isSame && seen === this.session) await this.open();
  }

  /** Stop listening. A running turn goes on without us. */
  close() {
    this.#closed.abort();
  }

  send(content, agent) {
    const body = this.session ? { content } : { content, agent };
    const isRepeat = JSON.stringify(this.#unsure?.body.content) === JSON.stringify(content);
    return this.#work(() => this.#deliver({ body, key: isRepeat ? this.#unsure.key : newId() }));
  }

  /** Answer one of the calls that the turn waits for. */
  answer(result) {
    return this.#work(
      async () => {
        const { id, round } = this.waiting;
        const request = { path: `/turns/${id}/resume`, body: { results: [result] } };
        await this.#finish(await this.#hear({ id, round }, request));
      },
      () => this.open(),
    );
  }

  async stop() {
    try {
      // Behind a gateway that does not stream, no event has named the turn yet.
      const id = this.live?.id ?? (await this.#api.get(this.#path())).active_turn_id;
      if (id) await this.#api.call("POST", this.#path(`/turns/${id}/cancel`));
      if (this.waiting) await this.open();
    } catch (error) {
      this.#fail(error);
    }
  }

  fork(throughRound) {
    return this.#work(async () => {
      location.hash = linkTo(await this.#fork(throughRound));
    });
  }

  /**
   * Send a round's messages again, in its place or in a fork, with `content` for that of `message`.
   * `seen` is the id of the last message when the user chose to. Resolves to whether the send began.
   */
  async redo(round, { message, content, inFork, seen = this.history.lastId } = {}) {
    let sent = null;
    await this.#work(async () => {
      const old = await this.history.fromRound(round);
      const messages = old
        .filter((own) => own.round === round && own.role === "user")
        .map((own) => ({ role: "user", content: own.id === message?.id ? content : own.content }));
      if (!messages.length) throw new Error("This round has no message of yours to send again.");
      const again = {
        body: messages.length > 1 ? { messages } : { content: messages[0].content },
        key: newId(),
      };
      if (inFork) {
        const id = await this.#fork(round - 1);
        remember(`outbox ${id}`, again);
        location.hash = linkTo(id);
      } else {
        const spare = await this.#rewind(round - 1, seen);
        const { title } = this.session;
        sent = { ...again, replaces: { round, spare, title, isEdit: Boolean(message) } };
      }
    });
    if (sent) this.#work(() => this.#deliver(sent));
    return Boolean(sent);
  }

  get #outbox() {
    return `outbox ${this.id}`;
  }

  #path(rest) {
    return sessionPath(this.id, rest);
  }

  /** Do one thing at a time, and show how it failed. */
  async #work(task, retry) {
    if (this.#isWorking) return;
    [this.#isWorking, this.spare] = [true, null];
    clearError();
    this.#view("draw");
    await task().catch((error) => this.#fail(error, error.retryable && retry));
    [this.#isWorking, this.live] = [false, null];
    this.#view("draw");
    nudgeOtherTabs();
    if (this.waiting) this.#watch(this.waiting);
  }

  /** Someone else may answer a waiting turn: staff, or the application that runs a client tool. */
  async #watch(waiting) {
    await new Promise((wake) => setTimeout(wake, WATCH_MS));
    if (this.waiting !== waiting || this.#closed.signal.aborted) return;
    const look = () => this.#api.get(this.#path(`/turns/${waiting.id}`));
    const turn = document.hidden
      ? waiting
      : await look().catch((error) => (error.retryable ? waiting : null));
    const needs = (own) => own?.pending.map((call) => call.id).join();
    if (needs(turn) === needs(waiting)) this.#watch(waiting);
    else this.open();
  }

  #fail(error, retry) {
    if (!this.#closed.signal.aborted) showError(error, retry);
  }

  async #read() {
    try {
      [this.session] = await Promise.all([this.#api.get(this.#path()), this.history.readNewest()]);
    } catch (error) {
      if (error.code === "not_found") this.#forgetSession();
      throw error;
    }
    this.live = this.waiting = null;
    this.#view("settle");
  }

  #forgetSession() {
    this.session = this.waiting = null;
    this.history = new History(this.#api, this.id);
    this.#view("unlist", this.id);
    this.#view("settle");
  }

  async #pickUp() {
    const id = this.session.active_turn_id;
    if (!id) return;
    const turn = await this.#api.get(this.#path(`/turns/${id}`));
    if (turn.status === "waiting") this.waiting = turn;
    else await this.#finish(await this.#hear({ id, round: turn.round ?? this.session.rounds + 1 }));
  }

  /** See a send through. Until its turn ends, the tab's outbox may hold the only copy of it. */
  async #deliver(sent) {
    remember(this.#outbox, sent);
    const input = sent.body.messages ?? [{ role: "user", content: sent.body.content }];
    const known = { id: sent.turnId, round: sent.round ?? (this.session?.rounds ?? 0) + 1, input };
    const request = sent.turnId ? null : { path: "/turns", body: sent.body, key: sent.key };
    const onStart = ({ id, round }) => {
      remember(this.#outbox, { ...sent, turnId: id, round });
      if (!this.session) this.#view("begin", input[0].content);
    };
    let turn;
    try {
      turn = await this.#hear(known, request, onStart);
    } catch (error) {
      this.#closed.signal.throwIfAborted();
      this.#unsure = isOutcomeUnknown(error) ? sent : null;
      await this.#takeBack(sent, input);
      throw error;
    }
    this.#unsure = null;
    if (turn.round === null) await this.#takeBack(sent, input);
    else if (sent.replaces) remember(`spare ${turn.id}`, sent.replaces.spare);
    forget(this.#outbox);
    // A turn that failed part way is taken up again by its key, and its tools are not run twice.
    const goOn = () =>
      this.#work(() => this.#deliver({ body: sent.body, key: sent.key, round: turn.round }));
    await this.#finish(turn, turn.round !== null && goOn);
  }

  /** Undo a send that stored nothing: the rounds that it replaced, and the text that was typed. */
  async #takeBack({ replaces }, input) {
    this.spare = replaces?.spare ?? null;
    const isRestored =
      replaces && !this.#unsure && (await this.#restore(replaces).catch(() => false));
    this.#closed.signal.throwIfAborted();
    forget(this.#outbox);
    if (isRestored && !replaces.isEdit) return;
    for (const message of input.toReversed()) this.#view("giveBack", message.content);
  }

  async #restore(replaces) {
    if (!(await restoreFromSpare(this.#api, this.me, this.id, replaces))) return false;
    await this.#discard(replaces.spare);
    await this.#read();
    return true;
  }

  async #discard(spare) {
    this.spare = null;
    if (await discardSpare(this.#api, spare)) this.#view("unlist", spare.id);
  }

  #hear(known, request, onStart) {
    const live = new LiveTurn(known, (name) => {
      if (name === "turn.started") {
        onStart?.(live);
        nudgeOtherTabs();
      }
      this.#view("drawSoon");
    });
    [this.live, this.waiting] = [live, null];
    this.#view("draw");
    return follow(this.#api, this.id, live, request, this.#closed.signal);
  }

  async #finish(turn, retry) {
    if (turn.error) this.#fail(new ApiError(turn.error), turn.error.retryable && retry);
    else if (turn.finish_reason === "length")
      this.#fail(new Error("The reply was cut off at the model’s limit."));
    else announceTurn(turn);
    try {
      await this.#read();
    } catch (error) {
      return this.#fail(error, () => this.open());
    }
    const spare = recall(`spare ${turn.id}`);
    if (spare && turn.status === "completed") await this.#discard(spare);
    else if (spare) this.spare = spare;
    if (turn.status === "waiting" && this.session.active_turn_id === turn.id) this.waiting = turn;
    else if (this.session.active_turn_id !== turn.id) await this.#pickUp();
  }

  async #fork(throughRound) {
    return (await this.#api.call("POST", this.#path("/fork"), { through_round: throughRound })).id;
  }

  /** Drop the later rounds, and resolve to a copy of the session that still has them. */
  async #rewind(throughRound, seen) {
    const spare = await makeSpare(this.#api, this.session);
    try {
      await this.#read();
      if (this.history.lastId !== seen) {
        throw new Error(
          "This session has changed elsewhere, so nothing was replaced. It is now up to date.",
        );
      }
      await this.#api.call("POST", this.#path("/rewind"), { through_round: throughRound });
    } catch (error) {
      if (error.retryable && error.code !== "session_busy") this.spare = spare;
      else await this.#discard(spare);
      throw error;
    }
    this.history.dropFrom(throughRound + 1);
    this.session.rounds = throughRound;
    return spare;
  }
}
