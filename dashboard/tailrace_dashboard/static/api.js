// Talks to the broker: single documents, and event streams that reconnect by themselves.

// Built from parts because fetch refuses a URL with a password in it, as the page's may have.
const BASE = `${location.origin}${location.pathname}api/v1/`;
// The broker sends something every three seconds, so this much silence means that it is frozen.
const SILENCE_MS = 10_000;
const RETRY_MS = 1000;
const RETRY_REFUSED_MS = 4000;

/** The broker answered, and said no. */
class Refusal extends Error {
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export function query(parameters) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

async function request(path, signal) {
  const response = await fetch(BASE + path, { signal });
  if (response.ok) return response;
  throw new Refusal((await response.json()).error);
}

// Clients choose timestamps and commits, up to 64 bits. One that a double would round stays text.
function exactly(_, value, context) {
  const isRounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return isRounded ? (context?.source ?? value) : value;
}

// A reviver is slow, and few documents need one.
const parse = (text) => JSON.parse(text, /\d{16}/.test(text) ? exactly : undefined);

export async function get(name, parameters, signal) {
  const response = await request(name + query(parameters), signal);
  return parse(await response.text());
}

/** Starts a request and returns a holder, whose `value` or `error` is set before `redraw`. */
export function load(name, parameters, { signal, redraw }) {
  const holder = {};
  get(name, parameters, signal)
    .then((value) => (holder.value = value))
    .catch((error) => (holder.error = error))
    .then(redraw);
  return holder;
}

/** Calls `on.status`, `on.document`, `on.refusal` and `on.lost` until `signal` aborts. */
export async function watch(path, on, signal) {
  while (!signal.aborted) {
    const silence = new AbortController();
    let timer;
    const heard = () => {
      clearTimeout(timer);
      timer = setTimeout(() => silence.abort(), SILENCE_MS);
    };
    let failure;
    try {
      heard();
      const response = await request(`events/${path}`, AbortSignal.any([signal, silence.signal]));
      for await (const [name, data] of events(response, heard)) {
        if (name === "refusal") throw new Refusal(data.error);
        if (!signal.aborted) on[name]?.(data);
      }
    } catch (error) {
      failure = error;
    }
    clearTimeout(timer);
    silence.abort();
    if (signal.aborted) return;
    if (failure instanceof Refusal) on.refusal(failure);
    else on.lost();
    await sleep(failure instanceof Refusal ? RETRY_REFUSED_MS : RETRY_MS);
  }
}

// EventSource would hide both the body of a refusal and the comments that show a live broker.
async function* events(response, heard) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    heard();
    const blocks = (pending + read.value).split("\n\n");
    pending = blocks.pop();
    for (const block of blocks) {
      const match = /^event: (\w+)\ndata: (.*)$/s.exec(block);
      if (match) yield [match[1], parse(match[2])];
    }
  }
}
