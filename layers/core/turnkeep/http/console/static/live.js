// A running turn, put together from its events.

export class LiveTurn {
  isReconnecting = false;
  #steps = new Map();
  #results = new Map();
  #onChange;

  /** `input` is the user's messages, where this tab knows them: the server may not list them yet. */
  constructor({ id = null, round, input = [] }, onChange) {
    Object.assign(this, { id, round, input });
    this.#onChange = onChange;
  }

  hear(name, data) {
    this.isReconnecting = name === "connection.lost";
    if (name === "turn.started") {
      this.id = data.id;
      this.round = data.round ?? this.round;
      // The event quotes only the start of the text, so it yields to this tab's own copy.
      if (!this.input.length)
        this.input = data.messages.map(({ role, content }) => ({ role, content: content || "…" }));
    } else if (name === "step.started") {
      // A step that starts again, after a crash, replaces what it had said.
      this.#steps.delete(data.step);
    } else if (name === "text.delta") {
      this.#step(data.step).content += data.text;
    } else if (name === "reasoning.delta") {
      this.#step(data.step).reasoning += data.text;
    } else if (name === "tool.called") {
      this.#step(data.step).calls.set(data.id, data);
    } else if (name === "tool.finished") {
      this.#results.set(data.id, data);
    }
    this.#onChange(name);
  }

  /** The turn's round: the messages that are `stored`, then those known only from events. */
  messagesAfter(stored) {
    const own = stored.filter((message) => message.turn_id === this.id);
    const storedSteps = own.filter((message) => message.role === "assistant").length;
    const messages = own.length ? [...stored] : [...stored, ...this.input];
    const answered = new Set();
    for (const message of own) {
      if (message.role === "assistant") answered.clear();
      else answered.add(message.tool_call_id);
    }
    const resultsOf = (step) =>
      [...this.#results.values()]
        .filter((result) => result.step === step)
        .map((result) => ({ ...result, role: "tool" }));
    if (storedSteps) {
      messages.push(
        ...resultsOf(storedSteps).filter((result) => !answered.has(result.tool_call_id)),
      );
    }
    for (const [step, { calls, ...said }] of this.#steps) {
      if (step <= storedSteps) continue;
      const tool_calls = [...calls.values()].map((call) => ({
        id: call.tool_call_id,
        function: call,
      }));
      messages.push({ ...said, role: "assistant", tool_calls }, ...resultsOf(step));
    }
    return messages;
  }

  #step(step) {
    if (!this.#steps.has(step))
      this.#steps.set(step, { content: "", reasoning: "", calls: new Map() });
    return this.#steps.get(step);
  }
}
