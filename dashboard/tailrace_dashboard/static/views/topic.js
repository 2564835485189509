// A topic's partitions as strips, its settings, and the head that its tabs share.

import { query } from "../api.js";
import { h } from "../dom.js";
import { byteRate, bytes, count, counted, recordRate } from "../format.js";
import { link, partitionLink, topicLink } from "../links.js";
import {
  badge,
  card,
  figures,
  heading,
  muted,
  pager,
  problemNotice,
  prose,
} from "../parts/blocks.js";
import { groupsOn, scaleOf, strip, stripLegend } from "../parts/strip.js";
import { table } from "../parts/table.js";
import { topicBadges } from "./topics.js";

const PAGE_PARTITIONS = 20;
const TABS = [["Partitions"], ["Messages", "messages"], ["Settings", "settings"]];

export function topicStream(topic, first = 0, limit = PAGE_PARTITIONS) {
  return `topic${query({ topic, first, limit })}`;
}

export function topicHead(summary, tab) {
  const { name, rates } = summary;
  return [
    heading(name, { trail: [["Topics", link(["topics"])]], badges: topicBadges(summary) }),
    figures(
      ["Offsets kept", count(summary.offsets), counted(summary.partitions, "partition")],
      ["Size", bytes(summary.size_bytes), `cleanup: ${summary.cleanup}`],
      ["Records in", recordRate(rates?.records_in), byteRate(rates?.bytes_in)],
      ["Records out", recordRate(rates?.records_out), byteRate(rates?.bytes_out)],
    ),
    h(
      "nav.tabs",
      { "aria-label": "Topic" },
      TABS.map(([title, ...path]) =>
        h("a", { href: topicLink(name, ...path), "aria-current": title === tab && "page" }, title),
      ),
    ),
  ];
}

export function topicView(page, name) {
  const first = Math.max(0, Number.parseInt(page.parameters.first, 10) || 0);

  function render({ summary, partitions }) {
    const drawing = { scale: scaleOf(partitions), groups: groupsOn(partitions) };
    const figure = (title, cell, minor = true) => ({ title, cell, minor, numeric: true });
    const columns = [
      {
        title: "Partition",
        class: "narrow",
        cell: ({ partition }) =>
          h(
            "a.chip",
            { href: partitionLink(name, partition), "aria-label": `Partition ${partition}` },
            partition,
          ),
      },
      figure("Log start", (each) => count(each.log_start)),
      { title: "Segments", class: "wide", cell: (each) => strip(name, each, drawing) },
      figure("High watermark", (each) => count(each.high_watermark)),
      figure("Log end", (each) => count(each.log_end), false),
      figure("Size", (each) => bytes(each.size_bytes)),
    ];
    return [
      topicHead(summary, "Partitions"),
      h("div.notices", partitions.flatMap((each) => each.problems).map(problemNotice)),
      h(
        "section.card.partitions",
        h("div.card-head", stripLegend(drawing.groups)),
        table(columns, partitions, { key: (each) => each.partition }),
        pager(first, PAGE_PARTITIONS, summary.partitions, (at) => page.go({ first: at || null })),
      ),
      h(
        "p.lesson",
        `The full width stands for ${counted(drawing.scale, "offset")}. Records are appended to ` +
          "the active segment; when it is full it is sealed and a new one begins. Retention " +
          "removes whole segments from the left. Open a partition to see its index at work.",
      ),
    ];
  }
  return { title: name, stream: topicStream(name, first), render };
}

const SETTING_COLUMNS = [
  { title: "Setting", cell: (setting) => h("code", setting.name) },
  { title: "Value", cell: (setting) => h("code", setting.value) },
  {
    title: "Meaning",
    class: "prose",
    minor: true,
    cell: ({ meaning }) => muted(prose(meaning)),
  },
  {
    title: "Source",
    cell: (setting) => (setting.is_default ? muted("default") : badge("set", "info")),
  },
];

export function settingsView(page, name) {
  const render = ({ summary, settings }) => [
    topicHead(summary, "Settings"),
    card(
      "Settings",
      h("code.muted", `tailrace topic alter ${name} --set KEY=VALUE`),
      table(SETTING_COLUMNS, settings, { key: (setting) => setting.name }),
    ),
  ];
  return { title: `${name} settings`, stream: topicStream(name), render };
}
