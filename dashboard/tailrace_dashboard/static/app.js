// Picks the view for the URL, feeds it from one event stream, and draws it inside the frame.
//
// A view is a function of (page, ...names in the path). It returns a `title`, the `stream` that it
// needs, `render(document)`, and optionally `receive(document)`, called for each new document.

import { watch } from "./api.js";
import { patch } from "./dom.js";
import { frame } from "./frame.js";
import { link, place } from "./links.js";
import { groupView } from "./views/group.js";
import { groupsView } from "./views/groups.js";
import { messagesView } from "./views/messages.js";
import { missingView } from "./views/missing.js";
import { overviewView } from "./views/overview.js";
import { partitionView } from "./views/partition.js";
import { settingsView, topicView } from "./views/topic.js";
import { topicsView } from "./views/topics.js";

const VIEWS = [
  [[], overviewView],
  [["topics"], topicsView],
  [["topics", "*"], topicView],
  [["topics", "*", "messages"], messagesView],
  [["topics", "*", "settings"], settingsView],
  [["topics", "*", "partitions", "*"], partitionView],
  [["groups"], groupsView],
  [["groups", "*"], groupView],
];

const root = document.getElementById("app");
const state = { connection: "connecting", status: null, restarted: null, refusal: null };
let view;
let viewLife;
let streamLife;
let latest = null;
let path = null;

function redraw() {
  const content = latest && !state.refusal ? view.render(latest) : null;
  patch(root, [frame(state, { section: place().parts[0], path, content, redraw })]);
}

const listeners = {
  status(status) {
    if (state.status && state.status.started !== status.started) state.restarted = status.started;
    state.status = status;
  },
  document(next) {
    Object.assign(state, { connection: "live", refusal: null });
    latest = next;
    view.receive?.(latest);
    redraw();
  },
  refusal(refusal) {
    Object.assign(state, { connection: "live", refusal });
    redraw();
  },
  lost() {
    state.connection = "lost";
    redraw();
  },
};

// A hidden tab holds no stream: it costs the broker nothing, and leaves the browser's few
// connections to the tabs in use.
function connect() {
  streamLife?.abort();
  if (document.hidden) return;
  streamLife = new AbortController();
  watch(view.stream, listeners, streamLife.signal);
}

function open() {
  const { parts, parameters } = place();
  const [pattern, build] = VIEWS.find(
    ([names]) =>
      names.length === parts.length && names.every((name, at) => [parts[at], "*"].includes(name)),
  ) ?? [[], missingView];

  viewLife?.abort();
  viewLife = new AbortController();
  const page = {
    parameters,
    redraw,
    signal: viewLife.signal,
    now: () => state.status.now,
    linkTo: (changes) => link(parts, { ...parameters, ...changes }),
    /** Changes parameters in place, without a new entry in the browser's history. */
    set(changes) {
      Object.assign(parameters, changes);
      history.replaceState(null, "", link(parts, parameters));
      redraw();
    },
    /** Opens this view afresh with other parameters. */
    go(changes) {
      const next = page.linkTo(changes);
      if (next === location.hash) open();
      else location.hash = next;
    },
  };

  const previous = { stream: view?.stream, path };
  view = build(page, ...parts.filter((_, at) => pattern[at] === "*"));
  path = link(parts);
  document.title = `${view.title} · Tailrace`;
  if (view.stream !== previous.stream) {
    if (path !== previous.path) latest = null;
    state.refusal = null;
    connect();
  } else if (latest) {
    view.receive?.(latest);
  }
  redraw();
  if (previous.path !== null && path !== previous.path) {
    scrollTo(0, 0);
    document.querySelector("main").focus({ preventScroll: true });
  }
}

addEventListener("hashchange", open);
document.addEventListener("visibilitychange", connect);
document.addEventListener("keydown", (event) => {
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || !search || event.target.matches("input, select")) return;
  event.preventDefault();
  search.focus();
});
open();
