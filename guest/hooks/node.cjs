// Hearth's hook for Node. It keeps the copies of a snapshot from sharing random numbers.
//
// The preloaded library adds it to NODE_OPTIONS, so it runs first in each process and each worker thread. It uses no
// syntax that is newer than Node 12.
"use strict";

const crypto = require("crypto");
const fs = require("fs");
const vm = require("vm");
const workerThreads = require("worker_threads");

const FINDINGS_FILE = `${__dirname}/findings`;
const HARMLESS_FOLDER = `${__dirname}/harmless`;
const REQUIRE_HOOK = `--require=${__filename}`;
const POOL_WORDS = 1024;

/** These libraries draw many ids' bytes at once, into a pool that a fork would share. */
const KEEPS_A_POOL = /\/node_modules\/(nanoid|uuid)\//;
const MIN_POOL_BYTES = 128;
const MAX_POOLS = 64;
/** These libraries' generators take their seed from the clock. */
const SEEDS_FROM_THE_CLOCK = /\/node_modules\/(mersenne-twister|mersennetwister)\//;

/**
 * Package managers and tsx draw names of temporary files, and ids of their own runs. core-js and react-dom draw names of
 * private properties. bcryptjs draws once to see whether it can.
 */
const HARMLESS = /\/(node_modules|nodejs)\/(bcryptjs|npm|pnpm|yarn|corepack|core-js|core-js-pure|react-dom|tsx)\/|\/yarn[^/]*(\/lib\/cli)?\.c?js/;

/** The functions of `node:crypto` that draw, apart from those that are replaced below. */
const DRAWING_FUNCTIONS = [
  "randomBytes",
  "pseudoRandomBytes",
  "randomFill",
  "generateKey",
  "generateKeySync",
  "generateKeyPair",
  "generateKeyPairSync",
  "generatePrime",
  "generatePrimeSync",
];

/** @typedef {{generation: ArrayBuffer, reseedOpenSSL(): void, startReseeder(): void, addPool(pool: Uint8Array): void}} Addon */
/** @typedef {(plain: Function, self: unknown, args: any[]) => unknown} Replacement */

/** @returns {Addon | undefined} */
function loadAddon() {
  const addon = { exports: /** @type {Addon} */ ({}) };
  try {
    process.dlopen(addon, `${__dirname}/addon.node`);
  } catch {
    // Addons may be turned off. The guest then finds no reseeder thread, and has each sandbox start the program.
    return undefined;
  }
  return addon.exports.generation && addon.exports;
}

/**
 * Replaces a function, and keeps its name and other properties.
 * @param {any} owner
 * @param {string} name
 * @param {Replacement} replacement
 */
function replace(owner, name, replacement) {
  if (owner && typeof owner[name] === "function") {
    owner[name] = new Proxy(owner[name], { apply: replacement });
  }
}

/** Returns the file and the line of each caller, from the innermost on, apart from Node's own and this hook's. */
function callers() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  Error.prepareStackTrace = (_, frames) => frames;
  Error.stackTraceLimit = 100;
  const stack = /** @type {NodeJS.CallSite[]} */ (/** @type {unknown} */ (new Error().stack));
  Error.prepareStackTrace = prepareStackTrace;
  Error.stackTraceLimit = stackTraceLimit;

  return stack
    .filter((frame) => frame.getFileName() && frame.getFileName() !== __filename)
    .map((frame) => `${frame.getFileName()}:${frame.getLineNumber()}`.replace("file://", ""))
    .filter((place) => !place.startsWith("node:"));
}

/** Returns where the draw that is under way comes from, or undefined if it is harmless. */
function callSite() {
  const places = callers();
  if (places.length === 0 || HARMLESS.test(places[0])) {
    return undefined;
  }
  const ownCode = places.find((place) => !place.includes("/node_modules/")) || places[0];
  const shorten = (/** @type {string} */ place) => place.replace(/^.*\/node_modules\/|^\/app\//, "");
  return ownCode === places[0] ? shorten(ownCode) : `${shorten(places[0])}, reached from ${shorten(ownCode)}`;
}

/** @param {string} finding */
function report(finding) {
  try {
    // Without O_CREAT, this fails once the snapshot has been taken.
    const findings = fs.openSync(FINDINGS_FILE, fs.constants.O_WRONLY | fs.constants.O_APPEND);
    fs.writeSync(findings, `${finding}\n`);
    fs.closeSync(findings);
  } catch {
    // This process is in a copy already, where a draw is no longer shared.
  }
}

/**
 * Some builds of Node read /dev/urandom as they load `dns`, which `listen(port, host)` does. That is only for the ids of
 * queries, which never leave the sandbox. So it is loaded here, with the read marked as harmless.
 */
function loadResolver() {
  try {
    const mark = fs.mkdtempSync(`${HARMLESS_FOLDER}/`);
    require("dns");
    fs.rmdirSync(mark);
  } catch {
    // The snapshot has been taken meanwhile.
  }
}

function reportOwnGenerators() {
  replace(require("module").prototype, "load", (plain, self, args) => {
    const library = SEEDS_FROM_THE_CLOCK.exec(args[0]);
    if (library) {
      report(`generator ${library[1]}`);
    }
    return Reflect.apply(plain, self, args);
  });
}

/** @param {Addon} addon */
function install(addon) {
  const generation = new Uint32Array(addon.generation);
  const fillRandomly = crypto.randomFillSync;
  const pool = new Uint32Array(POOL_WORDS);
  let used = POOL_WORDS;
  let seenGeneration = generation[0];
  // Whether the program is starting for a base snapshot, and has not yet drawn anything that every copy would share.
  let isMonitored = fs.existsSync(FINDINGS_FILE);
  if (isMonitored) {
    loadResolver();
    reportOwnGenerators();
  }

  /** Runs before each draw, so even code that was running at the snapshot draws nothing stale. */
  function beforeDraw() {
    if (generation[0] !== seenGeneration) {
      seenGeneration = generation[0];
      addon.reseedOpenSSL();
      used = POOL_WORDS;
      isMonitored = isMonitored && fs.existsSync(FINDINGS_FILE);
    }
    const site = isMonitored ? callSite() : undefined;
    if (site) {
      isMonitored = false;
      report(`draw ${site}`);
    }
  }

  /** Returns a random integer below 2 ** 53. */
  function draw53Bits() {
    if (used === POOL_WORDS) {
      fillRandomly(pool);
      used = 0;
    }
    used += 2;
    return (pool[used - 2] >>> 11) * 2 ** 32 + pool[used - 1];
  }

  // V8's own generator cannot be reseeded, so this takes its place. It is a method, as the original is no constructor.
  const { random } = {
    random() {
      beforeDraw();
      return draw53Bits() / 2 ** 53;
    },
  };

  /** @type {Replacement} */
  function draw(plain, self, args) {
    beforeDraw();
    return Reflect.apply(plain, self, args);
  }

  /** @type {Set<Uint8Array>} */
  const librariesPools = new Set();

  /**
   * Has the reseeder thread refill a library's pool after each restore. A worker's pool is left out, because its
   * memory may be freed before then.
   * @type {Replacement}
   */
  function fill(plain, self, args) {
    const [bytes] = args;
    const isLarge = bytes instanceof Uint8Array && bytes.length >= MIN_POOL_BYTES;
    const canAdd = isLarge && workerThreads.isMainThread && librariesPools.size < MAX_POOLS;
    if (canAdd && !librariesPools.has(bytes) && KEEPS_A_POOL.test(callers()[0])) {
      librariesPools.add(bytes);
      addon.addPool(bytes);
    }
    return draw(plain, self, args);
  }

  /**
   * Draws a UUID afresh. Node would take it from a cache, which a reseed does not empty.
   * @type {Replacement}
   */
  function drawUUID(plain, self, [options]) {
    const isValid = options === undefined || (typeof options === "object" && options !== null);
    return draw(plain, self, [isValid ? { disableEntropyCache: true } : options]);
  }

  /**
   * Replaces `randomInt`, for which Node has a cache that cannot be turned off. Node's own function is called only to
   * check the arguments.
   * @type {Replacement}
   */
  function drawInteger(plain, self, args) {
    const hasMinimum = args[1] !== undefined && typeof args[1] !== "function";
    const [min, max, callback] = hasMinimum ? args : [0, ...args];
    if (callback !== undefined && typeof callback !== "function") {
      return Reflect.apply(plain, self, args);
    }
    draw(plain, self, [min, max]);
    const range = max - min;
    // Bits from the last, incomplete run of `range` values would favour the low results.
    const limit = 2 ** 53 - (2 ** 53 % range);
    let bits = draw53Bits();
    while (bits >= limit) {
      bits = draw53Bits();
    }
    const result = min + (bits % range);
    return callback ? process.nextTick(callback, undefined, result) : result;
  }

  for (const name of DRAWING_FUNCTIONS) {
    replace(crypto, name, draw);
  }
  replace(crypto.ECDH.prototype, "generateKeys", draw);
  replace(crypto.DiffieHellman.prototype, "generateKeys", draw);
  replace(crypto, "randomFillSync", fill);
  replace(crypto, "randomUUID", drawUUID);
  replace(crypto, "randomUUIDv7", drawUUID);
  replace(crypto, "randomInt", drawInteger);
  if (crypto.webcrypto) {
    const webCrypto = Object.getPrototypeOf(crypto.webcrypto);
    const { randomUUID } = crypto;
    replace(webCrypto, "randomUUID", () => randomUUID());
    replace(webCrypto, "getRandomValues", fill);
    replace(Object.getPrototypeOf(crypto.webcrypto.subtle), "generateKey", draw);
  }
  if (!process.execArgv.some((flag) => /^--random[-_]seed/.test(flag))) {
    Math.random = random;
    shareWithContexts(random);
  }
  loadInWorkersWithOwnVariables();
  if (workerThreads.isMainThread) {
    addon.startReseeder();
  }
}

/**
 * Replaces `Math.random` in each `vm` context too, as each context has a `Math` of its own.
 * @param {() => number} random
 */
function shareWithContexts(random) {
  const { runInContext } = vm.Script.prototype;
  const done = new WeakSet();
  // The context gets a function of its own, so that its code cannot reach this context through `Math.random`.
  const source = "(draw) => { 'use strict'; Math.random = { random() { return draw(); } }.random; }";
  replace(vm.Script.prototype, "runInContext", (plain, self, args) => {
    const [context] = args;
    if (typeof context === "object" && context !== null && vm.isContext(context) && !done.has(context)) {
      done.add(context);
      if (!("Math" in context)) {
        runInContext.call(new vm.Script(source), context)(random);
      }
    }
    return Reflect.apply(plain, self, args);
  });
}

/** Adds the hook to a worker that is given an `env`, because such a worker takes its NODE_OPTIONS from that alone. */
function loadInWorkersWithOwnVariables() {
  /** @type {any} */ (workerThreads).Worker = new Proxy(workerThreads.Worker, {
    construct(plain, [file, options], target) {
      const env = options && options.env;
      if (typeof env !== "object" || env === null || String(env.NODE_OPTIONS).includes(REQUIRE_HOOK)) {
        return Reflect.construct(plain, [file, options], target);
      }
      const withHook = { ...env, NODE_OPTIONS: `${REQUIRE_HOOK} ${env.NODE_OPTIONS || ""}` };
      return Reflect.construct(plain, [file, { ...options, env: withHook }], target);
    },
  });
}

const addon = loadAddon();
if (addon) {
  install(addon);
}
