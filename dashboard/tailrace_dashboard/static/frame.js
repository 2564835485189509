// What surrounds every view: the navigation, the broker's state, and notices about the connection.

import { h } from "./dom.js";
import { clock, duration, sentence } from "./format.js";
import { link } from "./links.js";
import { empty, notice } from "./parts/blocks.js";
import { icon } from "./parts/icons.js";

const SECTIONS = [
  [undefined, "Overview", "overview"],
  ["topics", "Topics", "topic"],
  ["groups", "Groups", "group"],
];
const THEMES = ["auto", "light", "dark"];
const CONDITIONS = {
  connecting: ["idle", "Connecting"],
  lost: ["bad", "Disconnected"],
  ok: ["good", "Healthy"],
  degraded: ["warn", "Degraded"],
  failing: ["bad", "Failing"],
};
const REFUSALS = {
  UNKNOWN_TOPIC: "No such topic",
  UNKNOWN_PARTITION: "No such partition",
  UNKNOWN_GROUP: "No such group",
  NOT_AUTHORIZED: "Not yours to see",
  AUTHENTICATION_FAILED: "Reload the page to sign in",
};

// Browsers that block storage throw on any use of it; the theme then lasts until a reload.
function remembered(theme) {
  try {
    if (theme) localStorage.setItem("tailrace-theme", theme);
    return localStorage.getItem("tailrace-theme");
  } catch {
    return theme;
  }
}

const page = document.documentElement;
page.dataset.theme = remembered() ?? "auto";

function themeButton(redraw) {
  const theme = page.dataset.theme;
  const onclick = () => {
    page.dataset.theme = remembered(THEMES[(THEMES.indexOf(theme) + 1) % THEMES.length]);
    redraw();
  };
  const label = `Theme: ${theme}`;
  return h("button.theme", { onclick, title: label, "aria-label": label }, icon("theme"));
}

function sidebar({ connection, status }, section, redraw) {
  const condition = connection === "live" ? (status?.health ?? "connecting") : connection;
  const [tone, label] = CONDITIONS[condition];
  return h(
    "header.sidebar",
    h("a.brand", { href: link([]) }, h("img", { src: "static/logo.svg", alt: "" }), "Tailrace"),
    h(
      "nav",
      { "aria-label": "Sections" },
      SECTIONS.map(([name, title, picture]) =>
        h(
          "a",
          { href: link(name ? [name] : []), "aria-current": name === section && "page" },
          icon(picture),
          title,
        ),
      ),
    ),
    h(
      "div.broker",
      h("div.condition", { role: "status" }, h("span.dot", { class: tone }), label),
      themeButton(redraw),
      status &&
        h(
          "div.about",
          h("div", status.software),
          connection === "live" && h("div", `Up ${duration((status.now - status.started) / 1000)}`),
          status.user !== null && h("div", `Signed in as ${status.user}`),
        ),
    ),
  );
}

function connectionNotice(state, redraw) {
  if (state.connection === "lost") {
    const since = state.status ? ` These figures are from ${clock(state.status.now)}.` : "";
    return notice("bad", "The broker is not answering.", `Trying again every second.${since}`);
  }
  if (state.restarted === null) return null;
  const onclick = () => {
    state.restarted = null;
    redraw();
  };
  return notice(
    "info",
    `The broker restarted at ${clock(state.restarted)}.`,
    "The page is live again.",
    h("button.button", { onclick }, "Dismiss"),
  );
}

export function frame(state, { section, path, content, redraw }) {
  const { refusal, connection } = state;
  const refused =
    refusal &&
    h("div.card", empty("alert", REFUSALS[refusal.code] ?? "Refused", sentence(refusal.message)));
  return [
    h("button.skip", { onclick: () => document.querySelector("main").focus() }, "Skip to content"),
    sidebar(state, section, redraw),
    h(
      "main",
      { tabindex: -1, "aria-busy": String(!content && !refusal) },
      h("div.view", { key: path, class: connection === "lost" && "stale" }, refused || content),
    ),
    h("div.toast", { role: "alert" }, connectionNotice(state, redraw)),
  ];
}
