// A shell in a sandbox, run through the API for commands.

import { chunksOf, v1 } from "../api.js";

const COMMAND = "if command -v bash >/dev/null; then exec bash; else exec sh; fi";
/** A shell outlives its page if the sandbox is suspended or the server crashes. This ends it after an idle hour. */
const ENV = { TMOUT: "3600" };

export class Shell {
  #client;
  #sandbox;
  #closing = new AbortController();
  #pid = "";
  #unsent = "";
  #isSending = false;

  /** @param {import("../api.js").Client} client @param {string} sandbox */
  constructor(client, sandbox) {
    this.#client = client;
    this.#sandbox = sandbox;
  }

  /**
   * Runs the shell to its end, and returns why it ended. The next output is not read until `show` has finished.
   * @param {{rows: number, cols: number}} pty @param {(output: string) => Promise<void>} show
   */
  async run(pty, show) {
    const response = await this.#client.fetch(v1("sandboxes", this.#sandbox, "exec"), {
      method: "POST",
      headers: { Accept: "application/x-ndjson" },
      body: JSON.stringify({ command: COMMAND, env: ENV, pty }),
      signal: this.#closing.signal,
    });
    const decoder = new TextDecoder();
    let unfinishedLine = "";
    for await (const chunk of chunksOf(response)) {
      const lines = (unfinishedLine + decoder.decode(chunk, { stream: true })).split("\n");
      unfinishedLine = lines.pop() ?? "";
      for (const event of lines.map((line) => JSON.parse(line))) {
        if ("exit_code" in event) return `The shell has exited with ${event.exit_code}.`;
        if ("error" in event) return `The shell has ended: ${event.error.detail}`;
        if ("pid" in event) this.#pid = String(event.pid);
        await show(event.stdout ?? event.stderr ?? "");
        this.#sendInput();
      }
    }
    return "The connection to the shell has ended.";
  }

  /** @param {string} input */
  write(input) {
    this.#unsent += input;
    this.#sendInput();
  }

  /** @param {{rows: number, cols: number}} size */
  resize(size) {
    if (this.#pid) this.#client.send("POST", this.#route("resize"), size).catch(() => {});
  }

  /** The server kills the shell when its stream is closed. */
  close() {
    this.#closing.abort();
  }

  /** Sends one request at a time, so that the keys arrive in order. */
  async #sendInput() {
    if (this.#isSending) return;
    this.#isSending = true;
    try {
      while (this.#pid && this.#unsent) {
        const body = this.#unsent;
        this.#unsent = "";
        await this.#client.fetch(this.#route("stdin"), { method: "POST", body, signal: this.#closing.signal });
      }
      this.#isSending = false;
    } catch (error) {
      // A command line with some keys missing could do harm, so the shell ends.
      this.#closing.abort(error);
    }
  }

  /** @param {string} action */
  #route(action) {
    return v1("sandboxes", this.#sandbox, "processes", this.#pid, action);
  }
}
