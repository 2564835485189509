// The broker at a glance: what is wrong, what flows where, and how its parts are doing.

import { get } from "../api.js";
import { h } from "../dom.js";
import { byteRate, bytes, compact, count, counted, latency, recordRate } from "../format.js";
import { badge, card, figures, heading, meter, notice, problemNotice } from "../parts/blocks.js";
import { chart } from "../parts/chart.js";
import { diagram } from "../parts/diagram.js";
import { lagText } from "../parts/lag.js";

const KEPT_POINTS = 300;
const inAndOut = (field) => [
  ["In", `${field}_in`],
  ["Out", `${field}_out`],
];
const quantiles = (field) => [
  ["p50", `${field}_p50`],
  ["p99", `${field}_p99`],
];
const CHARTS = [
  { title: "Records", series: inAndOut("records"), format: recordRate, least: 10 },
  { title: "Bytes", series: inAndOut("bytes"), format: byteRate, least: 1000 },
  { title: "Produce latency", series: quantiles("produce"), format: latency, least: 0.001 },
  { title: "Fsync latency", series: quantiles("fsync"), format: latency, least: 0.001 },
  { title: "Connections", series: [["Open", "connections"]], format: compact, least: 4 },
  { title: "Disk use", series: [["Segments", "disk_bytes"]], format: bytes, least: 1000 },
];
const QUEUES = {
  waiting_syncs: ["Batches waiting for a sync", count],
  parked_fetches: ["Parked fetches", count],
  buffer_bytes: ["Buffer pool", bytes],
};

// With little traffic most seconds time nothing, so a latency is the last that was measured.
function latest(points) {
  const measured = points.flatMap(Object.entries).filter(([, value]) => value !== null);
  return Object.fromEntries(measured);
}

function queueRow({ name, used, limit }) {
  const words = name.charAt(0).toUpperCase() + name.slice(1).replaceAll("_", " ");
  const [label, format] = QUEUES[name] ?? [words, count];
  return h(
    "li",
    { key: name },
    h("span.grow", label),
    limit !== null && meter(used / limit, used >= limit * 0.9 && "warn"),
    h(
      "span.reading",
      h("b", format(used)),
      limit !== null && h("span.muted", ` of ${format(limit)}`),
    ),
  );
}

function taskRow({ name, state, failures, error }) {
  return h(
    "li",
    { key: name },
    h("span.grow", name.charAt(0).toUpperCase() + name.slice(1), error && h("p.muted", error)),
    failures > 0 && h("span.muted", counted(failures, "failure")),
    badge(state, { running: "good", retrying: "warn", down: "bad" }[state]),
  );
}

export function overviewView(page) {
  let history = [];
  let fetching = false;
  const cursor = {
    fraction: null,
    move(fraction) {
      cursor.fraction = fraction;
      page.redraw();
    },
  };

  function remember(points) {
    const byTime = new Map([...history, ...points].map((point) => [point.time, point]));
    history = [...byTime.values()].sort((a, b) => a.time - b.time).slice(-KEPT_POINTS);
  }

  // Events carry only the latest points. The rest are fetched when those do not meet ours.
  function receive({ recent }) {
    const joins = recent.length === 0 || history.at(-1)?.time >= recent[0].time;
    remember(recent);
    if (joins || fetching) return;
    fetching = true;
    get("history", {}, page.signal)
      .then(({ points }) => remember(points))
      .catch(() => {}) // The charts keep a gap, and the stream reports a broker that is gone.
      .then(() => {
        fetching = false;
        page.redraw();
      });
  }

  function render(overview) {
    const { totals, problems, queues, tasks } = overview;
    const now = latest(overview.recent);
    const unlisted = totals.problems - problems.length;
    const refusals = Object.entries(overview.refused_batches).map(
      ([code, times]) => `${count(times)} with ${code}`,
    );
    const verdict = totals.problems
      ? badge(
          counted(totals.problems, "problem"),
          problems[0].severity === "failing" ? "bad" : "warn",
        )
      : badge("No known problems", "good");
    return [
      heading("Overview", { badges: [verdict] }),
      h(
        "div.notices",
        problems.map(problemNotice),
        unlisted > 0 && notice("warn", null, `And ${count(unlisted)} more; Topics shows where.`),
        refusals.length > 0 &&
          notice("info", "Batches refused since the start:", refusals.join(", ")),
      ),
      figures(
        ["Records in", recordRate(now.records_in), byteRate(now.bytes_in)],
        ["Records out", recordRate(now.records_out), byteRate(now.bytes_out)],
        ["Produce p99", latency(now.produce_p99), `p50 ${latency(now.produce_p50)}`],
        [
          "Total lag",
          totals.groups ? lagText(totals.lag) : count(null),
          counted(totals.groups, "group"),
        ],
        ["Topics", count(totals.topics), counted(totals.partitions, "partition")],
        [
          "On disk",
          bytes(totals.size_bytes),
          totals.disk_free_bytes !== null && `${bytes(totals.disk_free_bytes)} free`,
        ],
      ),
      card("The path of a record", null, diagram(overview, now)),
      h(
        "div.charts",
        CHARTS.map((each) => chart(each, history, cursor)),
      ),
      h(
        "div.pair",
        card("Queues", null, h("ul.rows", queues.map(queueRow))),
        card("Supervised tasks", null, h("ul.rows", tasks.map(taskRow))),
      ),
    ];
  }

  return { title: "Overview", stream: "overview", receive, render };
}
