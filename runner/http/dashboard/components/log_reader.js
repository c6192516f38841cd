// Reads a log in both directions. Each host of a cluster has a log of its own, and this merges them by time.

const PAGE_SIZE = 200;
/** Following a log drops a host's oldest pages beyond this many entries. `readOlder` can fetch them again. */
const MAX_FOLLOWED_ENTRIES = 2000;

/** @typedef {LogEntry & {key: number}} KeyedEntry */
/** @typedef {{items: KeyedEntry[], previous: string | null}} KeptPage */

/**
 * The pages that have been read from one host, oldest first, and the cursor after them.
 * @typedef {{pages: KeptPage[], next: string}} HostLog
 */

export class LogReader {
  /** @type {Map<string, HostLog>} */
  #hosts = new Map();
  #lastKey = 0;
  /** @type {Promise<unknown>} */
  #lastRead = Promise.resolve();
  #get;
  #isOnEveryHost;
  /** The hosts that did not answer the last read. @type {string[]} */
  #silentHosts = [];

  /** @param {(query: QueryChanges) => Promise<LogPage>} get @param {boolean} isOnEveryHost */
  constructor(get, isOnEveryHost) {
    this.#get = get;
    this.#isOnEveryHost = isOnEveryHost;
  }

  get hasBegun() {
    return this.#hosts.size > 0;
  }

  readNewer() {
    return this.#inTurn(async () => {
      await this.#askEach(await this.#listHosts(), (node) => this.#readNewerOn(node));
    });
  }

  readOlder() {
    return this.#inTurn(async () => {
      await this.#askEach(await this.#listHosts(), async (node) => {
        const pages = this.#hosts.get(node)?.pages ?? [];
        const before = pages[0]?.previous;
        if (before) pages.unshift(this.#keep(await this.#get({ node, before, limit: PAGE_SIZE })));
      });
    });
  }

  /** Returns the entries, newest first. It stops where some host's have not been read, so that the list has no holes. */
  view() {
    const allPages = [...this.#hosts.values()].map((host) => host.pages);
    const withOlder = allPages.filter((pages) => pages[0].previous);
    const completeSince =
      withOlder
        .map((pages) => pages[0].items[0]?.time ?? "")
        .sort()
        .at(-1) ?? "";
    const entries = allPages
      .flat()
      .flatMap((page) => page.items)
      .filter((entry) => entry.time >= completeSince);
    entries.sort((one, other) => Date.parse(one.time) - Date.parse(other.time));
    return { entries: entries.reverse(), hasOlder: withOlder.length > 0, silentHosts: this.#silentHosts };
  }

  /** Returns the running hosts. What has been read from any other host stays, and counts as all that it has. */
  async #listHosts() {
    // An empty page still names the hosts. A single host names none, and is given the empty name here.
    const listed = (this.#isOnEveryHost && (await this.#get({ before: 0 })).nodes) || [""];
    for (const [node, host] of this.#hosts) {
      if (!listed.includes(node)) host.pages[0].previous = null;
    }
    return listed;
  }

  /** Runs one read at a time, as two would add the same page twice. @param {() => Promise<void>} read */
  #inTurn(read) {
    const done = this.#lastRead.then(read);
    this.#lastRead = done.catch(() => {});
    return done;
  }

  /** Throws only if no host answers. @param {string[]} nodes @param {(node: string) => Promise<void>} read */
  async #askEach(nodes, read) {
    const outcomes = await Promise.allSettled(nodes.map(read));
    this.#silentHosts = nodes.filter((_, index) => outcomes[index].status === "rejected");
    if (outcomes[0]?.status === "rejected" && this.#silentHosts.length === nodes.length) throw outcomes[0].reason;
  }

  /** @param {string} node */
  async #readNewerOn(node) {
    const host = this.#hosts.get(node);
    const page = host && (await this.#get({ node, after: host.next, limit: MAX_FOLLOWED_ENTRIES }));
    // A log that grows faster than it is read is taken up again at its end.
    if (!page || page.items.length === MAX_FOLLOWED_ENTRIES) {
      const newest = await this.#get({ node, limit: PAGE_SIZE });
      this.#hosts.set(node, { pages: [this.#keep(newest)], next: newest.next });
      return;
    }
    host.next = page.next;
    if (!page.items.length) return;
    host.pages.push(this.#keep(page));
    while (host.pages.reduce((sum, kept) => sum + kept.items.length, 0) > MAX_FOLLOWED_ENTRIES) host.pages.shift();
  }

  /** Gives each entry a key, by which the table keeps its row. @param {LogPage} page @returns {KeptPage} */
  #keep({ items, previous }) {
    return { items: items.map((entry) => ({ ...entry, key: ++this.#lastKey })), previous };
  }
}
