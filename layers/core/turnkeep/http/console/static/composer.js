// The box that a message is written in. Each session keeps its own draft.

import { contentOf, mediaNode, mediaOf, textOf } from "./content.js";
import { byId, el, iconButton, onFirstClick } from "./dom.js";
import { imagePart } from "./images.js";
import { forget, recall, remember } from "./memory.js";
import { showError } from "./notices.js";

const REQUEST_BYTES = 4 * 1024 * 1024;

/** Whether a key press means "send". On a touch screen, Enter is the only way to a new line. */
export function isSendKey(event) {
  // Safari ends a composition before its Enter arrives, and marks that with the code 229.
  const isComposing = event.isComposing || event.keyCode === 229;
  const isTouch = matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey;
  return event.key === "Enter" && !event.shiftKey && !isComposing && !isTouch;
}

export class Composer {
  #box = byId("message");
  #media = [];
  #attaching = Promise.resolve();
  #sessionId = null;
  #state = "idle";

  constructor({ onSend, onStop }) {
    const [form, picker] = [byId("composer"), byId("files")];
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      await this.#attaching;
      this.#submit(onSend);
    });
    this.#box.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && this.#state === "running" && !event.isComposing) onStop();
      if (!isSendKey(event)) return;
      event.preventDefault();
      form.requestSubmit();
    });
    this.#box.addEventListener("input", () => this.#fit());
    this.#box.addEventListener("paste", (event) => {
      // Office programs put a picture of the text beside the text.
      if (event.clipboardData.getData("text/plain") || !event.clipboardData.files.length) return;
      event.preventDefault();
      this.#attach(event.clipboardData.files);
    });
    addEventListener(
      "dragover",
      (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
    );
    addEventListener("drop", (event) => {
      if (!event.dataTransfer.files.length) return;
      event.preventDefault();
      this.#attach(event.dataTransfer.files);
    });
    picker.addEventListener("change", () => {
      this.#attach(picker.files);
      picker.value = "";
    });
    byId("attach").addEventListener("click", () => picker.click());
    byId("stop").addEventListener("click", onFirstClick(onStop));
    addEventListener("pagehide", () => recall("credentials") && this.#keepDraft());
    this.#hold(recall(this.#draftName) ?? "");
  }

  /** Put this draft away, and take out that of another session; `null` is the one not yet begun. */
  switchTo(sessionId) {
    this.#keepDraft();
    this.#sessionId = sessionId;
    this.#hold(recall(this.#draftName) ?? "");
  }

  /** Hand back a message that was not sent, ahead of whatever has been typed since. */
  giveBack(content) {
    const text = [textOf(content), this.#box.value].filter(Boolean).join("\n\n");
    this.#hold(contentOf(text, [...mediaOf(content), ...this.#media]));
  }

  /** "idle", "busy", or "running" for a turn that can be stopped. Typing is always possible. */
  set state(state) {
    // The body has the focus when the button that had it is gone.
    const hadFocus = [byId("send"), byId("stop"), document.body].includes(document.activeElement);
    const before = this.#state;
    this.#state = state;
    byId("send").disabled = state !== "idle";
    byId("send").hidden = state === "running";
    byId("stop").hidden = state !== "running";
    if (hadFocus && state !== before) this.focus();
  }

  focus() {
    // On a phone, that would cover the conversation with a keyboard.
    if (!matchMedia("(pointer: coarse)").matches) this.#box.focus();
  }

  get #draftName() {
    return `draft ${this.#sessionId ?? ""}`;
  }

  get #content() {
    return contentOf(this.#box.value, this.#media);
  }

  #submit(onSend) {
    const content = this.#content;
    if (this.#state !== "idle" || !(this.#box.value.trim() || this.#media.length)) return;
    if (new Blob([JSON.stringify(content)]).size > REQUEST_BYTES) {
      return showError(
        new Error("This message is over the limit of 4 MB. Shorten it, or remove an image."),
      );
    }
    this.#hold("");
    onSend(content);
  }

  #attach([...files]) {
    const add = (part) => this.#hold(contentOf(this.#box.value, [...this.#media, part]));
    for (const file of files)
      this.#attaching = this.#attaching.then(() => imagePart(file)).then(add, showError);
  }

  #keepDraft() {
    if (this.#content) remember(this.#draftName, this.#content);
    else forget(this.#draftName);
  }

  #hold(content) {
    this.#media = mediaOf(content);
    this.#box.value = textOf(content);
    const remove = (part) => {
      this.#hold(
        contentOf(
          this.#box.value,
          this.#media.filter((other) => other !== part),
        ),
      );
      this.focus();
    };
    byId("attachments").replaceChildren(
      ...this.#media.map((part, index) =>
        el(
          "li",
          {},
          mediaNode(part),
          iconButton("close", `Remove attachment ${index + 1}`, () => remove(part)),
        ),
      ),
    );
    this.#fit();
  }

  #fit() {
    this.#box.style.height = "auto";
    if (this.#box.value) this.#box.style.height = `${this.#box.scrollHeight}px`;
  }
}
