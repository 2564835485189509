// Browses a topic's records: from an offset, a time or either end, by page or live.

import { get, load, sleep } from "../api.js";
import { h, hasSelection } from "../dom.js";
import { bytes, count, counted, moment } from "../format.js";
import { badge, empty, errorNotice, muted, notice, searchBox, stepButton } from "../parts/blocks.js";
import { formsOf, inBrief, inFull } from "../parts/content.js";
import { icon } from "../parts/icons.js";
import { bodyRow, headRow } from "../parts/table.js";
import { topicHead, topicStream } from "./topic.js";

const PAGE_RECORDS = 50;
const FOLLOWED_RECORDS = 200;
// The most partitions that the broker merges into one page.
const MERGED = 64;
const STARTS = { latest: "Newest", earliest: "Oldest", offset: "From offset", time: "From time" };

const idOf = ({ partition, offset }) => `${partition}/${offset}`;
const option = (value, label) => h("option", { value }, label);
const field = (label, control) => h("label.field", { key: label }, h("span", label), control);
const startKind = (from) => (from in STARTS ? from : /^\d+$/.test(from) ? "offset" : "time");

function partitionOptions(total) {
  const options = [];
  for (let first = 0; first < total; first += MERGED) {
    const last = Math.min(total, first + MERGED) - 1;
    options.push(option(first ? `${first}-${last}` : "", total > MERGED ? `${first} – ${last}` : "All"));
  }
  return [options, Array.from({ length: total }, (_, number) => option(String(number), number))];
}

function contentPanel(label, content, opened, redraw) {
  if (!content?.size) return h("div.part", h("h3", label), h("p", inBrief(content)));
  const forms = formsOf(content);
  const form = forms.includes(opened.forms[label]) ? opened.forms[label] : forms[0];
  const choose = (next) => () => {
    opened.forms[label] = next;
    redraw();
  };
  return h(
    "div.part",
    h(
      "div.part-head",
      h("h3", label),
      muted(bytes(content.size)),
      content.truncated && badge("only the start is shown", "warn"),
      h(
        "div.switch",
        { role: "group", "aria-label": `${label} format` },
        forms.map((each) =>
          h("button", { key: each, "aria-pressed": String(each === form), onclick: choose(each) }, each),
        ),
      ),
    ),
    inFull(content, form),
  );
}

function recordPanel(brief, opened, redraw) {
  const record = opened.whole?.value ?? brief;
  return h(
    "div.record",
    opened.whole?.error && errorNotice(opened.whole.error),
    contentPanel("Value", record.value, opened, redraw),
    h(
      "div",
      contentPanel("Key", record.key, opened, redraw),
      h(
        "div.part",
        h("h3", "Headers"),
        record.headers.length === 0 && h("p", h("em", muted("none"))),
        h("dl.headers", record.headers.map(({ name, value }) => [h("dt", h("code", name)), h("dd", inBrief(value))])),
        record.truncated && h("p.muted", "This record is too large to show whole; tailrace consume reads all of it."),
      ),
      h("div.part", h("h3", "Timestamp"), h("p", moment(record.timestamp), " ", h("code.muted", record.timestamp))),
    ),
  );
}

export function messagesView(page, topic) {
  const { partition, from = "latest", search, cursor, direction, follow } = page.parameters;
  const asked = { topic, partition, search, limit: PAGE_RECORDS };
  const newestFirst = from === "latest";
  const backward = direction ? direction === "backward" : newestFirst;
  const opened = new Map();
  let kind = startKind(from);
  let result = null;

  const isHeld = () => opened.size > 0 || hasSelection(document.querySelector("main"));

  async function keepFollowing() {
    let pause = 0;
    for (await sleep(pause); !page.signal.aborted; await sleep(pause)) {
      const began = performance.now();
      if (!document.hidden && !(result.value && isHeld())) {
        const before = result.value;
        try {
          const next = await get("messages", { ...asked, stop: before?.start }, page.signal);
          // If the new records do not reach back to the old, the old go: a list has no gaps.
          const kept = before && !next.more ? before.messages : [];
          const messages = [...next.messages, ...kept].slice(0, FOLLOWED_RECORDS);
          if (!(before && isHeld())) result = { value: { ...next, messages } };
        } catch (error) {
          result = { error };
        }
        page.redraw();
      }
      // The slower the broker is to answer, the less often it is asked.
      pause = Math.min(10_000, Math.max(1000, 30 * (performance.now() - began)));
    }
  }

  function receive({ may_read }) {
    const wasUnreachable = result?.error && !result.error.code && !follow;
    if (!may_read || (result && !wasUnreachable)) return;
    result = follow ? {} : load("messages", { ...asked, from, cursor, direction }, page);
    if (follow) keepFollowing();
  }

  function toggle(record) {
    if (!opened.delete(idOf(record))) {
      const place = { topic, partition: record.partition, offset: record.offset };
      opened.set(idOf(record), { forms: {}, whole: record.truncated ? load("message", place, page) : null });
    }
    page.redraw();
  }

  function controls(summary) {
    const apply = (form, changes) => {
      const start = form.start.value;
      const typed = form.position?.value.replace(/[\s,_]/g, "");
      const next = start === "time" ? new Date(typed).toISOString() : start === "offset" ? typed : start;
      const chosen = { partition: form.partition.value, search: form.search.value, cursor: null, direction: null };
      page.go({ ...chosen, from: next === "latest" ? null : next, follow: next === "latest" ? follow : null, ...changes });
    };
    const onsubmit = (event) => {
      event.preventDefault();
      apply(event.target);
    };
    const onStart = (event) => {
      kind = event.target.value;
      page.redraw();
      if (kind === "latest" || kind === "earliest") apply(event.target.form);
    };
    const position = { name: "position", required: true };
    const time = startKind(from) === "time" ? from : page.now() - 300_000;
    return h(
      "form.card-head.controls",
      { onsubmit },
      field(
        "Partition",
        h("select", { name: "partition", value: partition ?? "", onchange: (event) => event.target.form.requestSubmit() }, partitionOptions(summary.partitions)),
      ),
      field("Start", h("select", { name: "start", value: kind, onchange: onStart }, Object.entries(STARTS).map((each) => option(...each)))),
      kind === "offset" &&
        field("Offset", h("input", { ...position, inputmode: "numeric", pattern: "[0-9, _]+", value: startKind(from) === "offset" ? from : "" })),
      kind === "time" &&
        field("Local time", h("input", { ...position, type: "datetime-local", step: 1, value: localTime(time) })),
      h("div.grow", { key: "search" }, searchBox("Search keys, values and headers", { name: "search", value: search })),
      h("button.button.primary", { key: "show" }, "Show"),
      h(
        "button.button",
        {
          key: "follow",
          type: "button",
          "aria-pressed": String(Boolean(follow)),
          onclick: () => page.go({ from: null, cursor: null, direction: null, follow: follow ? null : 1 }),
        },
        h("span.dot", { class: follow ? "good" : "idle" }),
        "Follow live",
      ),
    );
  }

  // Fixed when first needed: a value that moved with the clock would overwrite what is typed.
  let suggested;
  function localTime(time) {
    suggested ??= moment(new Date(time).getTime()).slice(0, 19).replace(" ", "T");
    return suggested;
  }

  const columns = [
    {
      title: "Offset",
      class: "offset",
      cell: (record) =>
        h("button.disclose", { "aria-expanded": String(opened.has(idOf(record))) }, icon("right"), count(record.offset)),
    },
    { title: "Partition", class: "partition", minor: true, cell: (record) => record.partition },
    { title: "Timestamp", class: "time", minor: true, cell: (record) => muted(moment(record.timestamp)) },
    { title: "Key", class: "key-column", minor: true, cell: (record) => inBrief(record.key) },
    { title: "Value", cell: (record) => inBrief(record.value) },
  ];

  function recordsTable(records) {
    const rows = records.map((record) => {
      const id = idOf(record);
      const onclick = (event) => hasSelection(event.currentTarget) || toggle(record);
      const span = matchMedia("(max-width: 760px)").matches ? 2 : columns.length;
      return [
        bodyRow(columns, record, { key: id, class: opened.has(id) ? "message marked" : "message", onclick }),
        opened.has(id) &&
          h("tr.opened", { key: `${id} opened` }, h("td", { colspan: span }, recordPanel(record, opened.get(id), page.redraw))),
      ];
    });
    return h("table.messages", headRow(columns), h("tbody", rows));
  }

  function footer({ messages, start, next, more, scanned }) {
    const searched = search && !follow ? `, of ${count(scanned)} searched` : "";
    const summary = muted(counted(messages.length, "record") + searched);
    if (follow) return h("div.card-foot", summary, opened.size > 0 && badge("Paused while a record is open", "warn"));
    const stepTo = (back, label) => {
      const onward = back === backward;
      const atEdge = !cursor && from === (back ? "earliest" : "latest");
      return stepButton(label, onward ? more : !atEdge, () =>
        page.go({ cursor: onward ? next : start, direction: back ? "backward" : "forward" }),
      );
    };
    const [before, after] = newestFirst ? ["Newer", "Older"] : ["Older", "Newer"];
    return h("div.card-foot", summary, stepTo(!newestFirst, [icon("left"), before]), stepTo(newestFirst, [after, icon("right")]));
  }

  function nothing({ more, scanned }, summary) {
    if (summary.offsets === 0) {
      return empty("message", "No records yet", "Produce one, or follow live and wait.", `echo hello | tailrace produce ${topic}`);
    }
    if (!search) return empty("message", "No records here", "There are none in this part of the log.");
    const onward = `The search stopped after ${counted(scanned, "record")}. ${backward ? "Older" : "Newer"} goes on from there.`;
    return empty("search", "No matches", follow ? "Waiting for one." : more ? onward : "The search reached the end of the log.");
  }

  function render({ summary, may_read }) {
    const found = result?.value;
    const records = found && (backward === newestFirst ? found.messages : found.messages.toReversed());
    const browser = () => [
      controls(summary),
      result?.error && h("div.card-body", errorNotice(result.error)),
      found?.notes.length > 0 && h("div.card-body.notices", found.notes.map((note) => notice("warn", null, note))),
      h("div.results", { key: "results" }, found && (records.length ? recordsTable(records) : nothing(found, summary))),
      h("div", { key: "footer" }, footer(found ?? { messages: [], more: false, scanned: 0 })),
    ];
    return [
      topicHead(summary, "Messages"),
      h("section.card", may_read ? browser() : empty("alert", "Not yours to read", "Browsing needs the read grant on this topic.")),
    ];
  }
  return { title: `${topic} messages`, stream: topicStream(topic), receive, render };
}
