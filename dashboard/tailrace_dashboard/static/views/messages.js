// Browses a topic's records: from an offset, a time or either end, by page or live.

import { get, load, sleep } from "../api.js";
import { h, hasSelection } from "../dom.js";
import { count, counted, moment } from "../format.js";
import { badge, empty, errorNotice, muted, notice, stepButton } from "../parts/blocks.js";
import { browseForm } from "../parts/browse.js";
import { inBrief } from "../parts/content.js";
import { icon } from "../parts/icons.js";
import { recordPanel } from "../parts/record.js";
import { bodyRow, headRow } from "../parts/table.js";
import { topicHead, topicStream } from "./topic.js";

const PAGE_RECORDS = 50;
const FOLLOWED_RECORDS = 200;

const idOf = ({ partition, offset }) => `${partition}/${offset}`;

export function messagesView(page, topic) {
  const { partition, from = "latest", search, cursor, direction, follow } = page.parameters;
  const asked = { topic, partition, search, limit: PAGE_RECORDS };
  const newestFirst = from === "latest";
  const backward = direction ? direction === "backward" : newestFirst;
  const opened = new Map();
  const controls = browseForm(page);
  let result = null;

  const isHeld = () => opened.size > 0 || hasSelection(document.querySelector("main"));

  async function keepFollowing() {
    while (!page.signal.aborted) {
      const began = performance.now();
      if (!document.hidden && !(result.value && isHeld())) {
        const before = result.value;
        try {
          const next = await get("messages", { ...asked, stop: before?.start }, page.signal);
          // If the new records do not reach back to the old, the old go: a list has no gaps.
          const kept = before && !next.more ? before.messages : [];
          const messages = [...next.messages, ...kept].slice(0, FOLLOWED_RECORDS);
          if (!(before && isHeld()))
            result = { value: { ...next, messages, isSampled: Boolean(before) && next.more } };
        } catch (error) {
          result = { error };
        }
        page.redraw();
      }
      // The slower the broker is to answer, the less often it is asked.
      await sleep(Math.min(10_000, Math.max(1000, 30 * (performance.now() - began))));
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
      opened.set(idOf(record), {
        forms: {},
        whole: record.truncated ? load("message", place, page) : null,
      });
    }
    page.redraw();
  }

  const columns = [
    {
      title: "Offset",
      class: "offset",
      cell: (record) =>
        h(
          "button.disclose",
          { "aria-expanded": String(opened.has(idOf(record))) },
          icon("right"),
          count(record.offset),
        ),
    },
    { title: "Partition", class: "partition", minor: true, cell: (record) => record.partition },
    {
      title: "Timestamp",
      class: "time",
      minor: true,
      cell: (record) => muted(moment(record.timestamp)),
    },
    { title: "Key", class: "key-column", minor: true, cell: (record) => inBrief(record.key) },
    { title: "Value", cell: (record) => inBrief(record.value) },
  ];

  function recordsTable(records) {
    const rows = records.map((record) => {
      const id = idOf(record);
      const onclick = (event) => hasSelection(event.currentTarget) || toggle(record);
      const span = matchMedia("(max-width: 760px)").matches ? 2 : columns.length;
      return [
        bodyRow(columns, record, {
          key: id,
          class: opened.has(id) ? "message marked" : "message",
          onclick,
        }),
        opened.has(id) &&
          h(
            "tr.opened",
            { key: `${id} opened` },
            h("td", { colspan: span }, recordPanel(record, opened.get(id), page.redraw)),
          ),
      ];
    });
    return h("table.messages", headRow(columns), h("tbody", rows));
  }

  function footer({ messages, start, next, more, scanned, isSampled }) {
    const searched = search && !follow ? `, of ${count(scanned)} searched` : "";
    const summary = muted(counted(messages.length, "record") + searched);
    if (follow)
      return h(
        "div.card-foot",
        summary,
        isSampled && badge("Too many to show: these are the newest"),
        opened.size > 0 && badge("Paused while a record is open", "warn"),
      );
    const stepTo = (back, label) => {
      const onward = back === backward;
      const atEdge = !cursor && from === (back ? "earliest" : "latest");
      return stepButton(label, onward ? more : !atEdge, () =>
        page.go({ cursor: onward ? next : start, direction: back ? "backward" : "forward" }),
      );
    };
    const [before, after] = newestFirst ? ["Newer", "Older"] : ["Older", "Newer"];
    return h(
      "div.card-foot",
      summary,
      stepTo(!newestFirst, [icon("left"), before]),
      stepTo(newestFirst, [after, icon("right")]),
    );
  }

  function nothing({ more, scanned }, summary) {
    if (summary.offsets === 0) {
      return empty(
        "message",
        "No records yet",
        "Produce one, or follow live and wait.",
        `echo hello | tailrace produce ${topic}`,
      );
    }
    if (!search)
      return empty("message", "No records here", "There are none in this part of the log.");
    const onward = `The search stopped after ${counted(scanned, "record")}. ${backward ? "Older" : "Newer"} goes on from there.`;
    return empty(
      "search",
      "No matches",
      follow ? "Waiting for one." : more ? onward : "The search reached the end of the log.",
    );
  }

  function render({ summary, may_read }) {
    const found = result?.value;
    const records =
      found && (backward === newestFirst ? found.messages : found.messages.toReversed());
    const browser = () => [
      controls(summary),
      result?.error && h("div.card-body", errorNotice(result.error)),
      found?.notes.length > 0 &&
        h(
          "div.card-body.notices",
          found.notes.map((note) => notice("warn", null, note)),
        ),
      h(
        "div.results",
        { key: "results" },
        found && (records.length ? recordsTable(records) : nothing(found, summary)),
      ),
      h("div", { key: "footer" }, footer(found ?? { messages: [], more: false, scanned: 0 })),
    ];
    return [
      topicHead(summary, "Messages"),
      h(
        "section.card",
        may_read
          ? browser()
          : empty("alert", "Not yours to read", "Browsing needs the read grant on this topic."),
      ),
    ];
  }
  return { title: `${topic} messages`, stream: topicStream(topic), receive, render };
}
