// One partition in depth: its segments, a segment's sparse index, and how an offset is found.

import { get, load } from "../api.js";
import { h } from "../dom.js";
import { bytes, count, counted, duration, span } from "../format.js";
import { groupLink, link, messagesLink, topicLink } from "../links.js";
import {
  badge,
  card,
  empty,
  errorNotice,
  figures,
  heading,
  muted,
  pager,
  problemNotice,
} from "../parts/blocks.js";
import { colourOf, groupsOn, scaleOf, strip, stripLegend } from "../parts/strip.js";
import { table } from "../parts/table.js";
import { topicStream } from "./topic.js";

const PAGE_ENTRIES = 100;

const step = (title, ...body) => h("li", h("h3", title), body);

function lookupSteps(lookup, recordLink) {
  const { offset, segment, floor, frames, frames_walked } = lookup;
  const skipped = frames_walked - frames.length;
  const walk = frames.map((frame, at) =>
    h(
      "span.frame",
      {
        class: at === frames.length - 1 && "found",
        title: `${counted(frame.records, "record")}, ${bytes(frame.size_bytes)}`,
      },
      h("b", span(frame.base_offset, frame.next_offset)),
      muted(`byte ${count(frame.position)}`),
    ),
  );
  return h(
    "ol.steps",
    step(
      "Pick the segment",
      h(
        "p.muted",
        `A binary search over the base offsets of ${counted(lookup.segments, "segment")}.`,
      ),
      h("p", h("code", lookup.file)),
      h("p", `It holds offsets ${span(segment.base_offset, segment.next_offset)}.`),
    ),
    step(
      "Find the floor entry",
      h(
        "p.muted",
        `A binary search of its ${bytes(lookup.index_entries * 8)} index for the last entry at or before ${count(offset)}.`,
      ),
      floor
        ? h(
            "p",
            "Offset ",
            h("b", count(floor.offset)),
            " is at byte ",
            h("b", count(floor.position)),
            ".",
          )
        : h("p", "No entry is that early, so reading starts at the first frame."),
    ),
    step(
      "Walk the frames",
      h(
        "p.muted",
        `${counted(frames_walked, "frame header")} checked, hopping from one to the next.`,
      ),
      h("div.frames", skipped > 0 && h("span.frame", muted(`${count(skipped)} earlier`)), walk),
      recordLink && h("p", h("a", { href: recordLink }, "Show the record")),
    ),
  );
}

function segmentPanel(detail, { now, floor, first, go }) {
  const { segment, file, index, index_entries } = detail;
  const since = (time) => duration(time === null ? null : (now - time) / 1000);
  const columns = [
    { title: "Offset", numeric: true, cell: (entry) => count(entry.offset) },
    {
      title: "Stored as",
      numeric: true,
      cell: (entry) => muted(`+${count(entry.offset - segment.base_offset)}`),
    },
    { title: "Byte position", numeric: true, cell: (entry) => count(entry.position) },
  ];
  const isFloor = (entry) => entry.offset === floor?.offset;
  const ticks = index.map((entry) =>
    h("i", {
      class: isFloor(entry) && "floor",
      style: { left: `${(entry.position / segment.size_bytes) * 100}%` },
    }),
  );
  const fact = (label, value) => h("div", h("dt", label), h("dd", value));
  return [
    h(
      "div.card-body",
      h("p", h("code", file)),
      h(
        "dl.facts",
        fact("Offsets", span(segment.base_offset, segment.next_offset)),
        fact("Size", bytes(segment.size_bytes)),
        fact("Age", since(detail.first_append)),
        fact("Since last append", since(detail.last_append)),
        fact("Index", `${count(index_entries)} × 8 B`),
      ),
      h(
        "div.ticks",
        { role: "img", "aria-label": "Where the entries below point in the file" },
        ticks,
      ),
    ),
    index.length
      ? h(
          "div.tall",
          { key: first, tabindex: 0 },
          table(columns, index, { key: (entry) => entry.offset, marked: isFloor }),
        )
      : empty("search", "No index entries yet", "The index is sparse: a short segment needs none."),
    pager(first, PAGE_ENTRIES, index_entries, go),
  ];
}

// Scrolls the list alone: scrollIntoView would move the page too.
function revealFloor() {
  const list = document.querySelector(".tall");
  const row = list?.querySelector(".marked");
  if (!row) return;
  const [outer, inner] = [list, row].map((each) => each.getBoundingClientRect());
  list.scrollTop += inner.top - outer.top - outer.height / 2;
}

function groupsCard({ groups, group_count }, names) {
  const columns = [
    {
      title: "Group",
      class: "name",
      cell: ({ group }) => [
        h("i.pin", { class: colourOf(names, group) }),
        h("a", { href: groupLink(group) }, group),
      ],
    },
    { title: "Committed", numeric: true, cell: (mark) => count(mark.committed) },
    { title: "Lag", numeric: true, cell: (mark) => count(mark.lag) },
  ];
  const cut =
    group_count > groups.length && `The ${groups.length} furthest behind of ${count(group_count)}`;
  return card("Groups", cut && muted(cut), table(columns, groups, { key: (mark) => mark.group }));
}

export function partitionView(page, topic, number) {
  const { offset, segment: chosen } = page.parameters;
  const place = { topic, partition: number };
  const lookup = offset ? load("lookup", { ...place, offset }, page) : {};
  const detail = { first: 0, at: null, asked: null };

  /** An offset in the segment that is open: the one looked up, chosen, or else active. */
  function opened({ segments, log_start }) {
    const wanted = lookup.value?.offset ?? Number.parseInt(chosen, 10);
    return Math.max(log_start, Number.isNaN(wanted) ? segments.at(-1).base_offset : wanted);
  }
  const holds = (segment, at) =>
    at >= segment.base_offset && (at < segment.next_offset || segment.active);

  // Fetches the open segment again only when it, or its size, has changed.
  function refresh(partition) {
    const at = opened(partition);
    // A lookup opens the page of the index that has its floor entry.
    const floorPage = Math.floor((lookup.value?.floor_number ?? 0) / PAGE_ENTRIES);
    if (at !== detail.at)
      Object.assign(detail, { at, first: floorPage * PAGE_ENTRIES, isNew: true });
    const size = partition.segments.find((each) => holds(each, at))?.size_bytes;
    const asked = `${at} ${size} ${detail.first}`;
    if (asked === detail.asked) return;
    detail.asked = asked;
    get("segment", { ...place, offset: at, first: detail.first, limit: PAGE_ENTRIES }, page.signal)
      .then(
        (value) => ({ value, error: null }),
        (error) => ({ value: null, error }),
      )
      .then((outcome) => {
        if (detail.asked !== asked) return;
        Object.assign(detail, outcome);
        page.redraw();
        if (detail.isNew) revealFloor();
        detail.isNew = false;
      });
  }

  function lookupCard(mayRead, partition) {
    const onsubmit = (event) => {
      event.preventDefault();
      page.go({ segment: null, offset: event.target.offset.value.replace(/[\s,_]/g, "") });
    };
    const example = Math.floor((partition.log_start + partition.high_watermark) / 2);
    const recordLink = mayRead && messagesLink(topic, { partition: number, from: offset });
    const input = { name: "offset", value: offset, inputmode: "numeric", autocomplete: "off" };
    return card(
      "Look up an offset",
      h(
        "form.controls",
        { onsubmit },
        h("input", { ...input, "aria-label": "Offset", placeholder: `Such as ${example}` }),
        h("button.button.primary", "Look up"),
      ),
      h(
        "div.card-body",
        lookup.value && lookupSteps(lookup.value, recordLink),
        lookup.error && errorNotice(lookup.error),
        !offset &&
          h(
            "p.muted",
            "Type an offset to see how the broker finds it without reading the whole log.",
          ),
      ),
    );
  }

  function segmentsCard(partition) {
    const columns = [
      {
        title: "Offsets",
        class: "name",
        cell: (each) => [
          h(
            "a",
            { href: page.linkTo({ segment: each.base_offset, offset: null }) },
            span(each.base_offset, each.next_offset),
          ),
          each.active && badge("active", "info"),
          each.count > 1 && badge(counted(each.count, "segment")),
        ],
      },
      { title: "Size", numeric: true, cell: (each) => bytes(each.size_bytes) },
    ];
    const rows = table(columns, partition.segments.toReversed(), {
      key: (each) => each.base_offset,
      marked: (each) => holds(each, opened(partition)),
    });
    return card("Segments", muted("Newest first"), h("div.taller", rows));
  }

  function render({ may_read, partitions: [partition] }) {
    refresh(partition);
    const groups = groupsOn([partition]);
    const drawing = {
      scale: scaleOf([partition]),
      groups,
      labelled: true,
      opened: opened(partition),
      sought: lookup.value?.offset,
    };
    const segmentCount = partition.segments.reduce((sum, each) => sum + each.count, 0);
    const go = (first) => {
      detail.first = first;
      refresh(partition);
    };
    return [
      heading(`Partition ${number}`, {
        trail: [
          ["Topics", link(["topics"])],
          [topic, topicLink(topic)],
        ],
      }),
      h("div.notices", partition.problems.map(problemNotice)),
      figures(
        ["Log start", count(partition.log_start), "the first offset that is kept"],
        ["High watermark", count(partition.high_watermark), "consumers read up to here"],
        ["Log end", count(partition.log_end), "the next record’s offset"],
        ["Size", bytes(partition.size_bytes), counted(segmentCount, "segment")],
      ),
      h(
        "section.card",
        h("div.card-head", stripLegend(groups)),
        h("div.card-body.large-strip", strip(topic, partition, drawing)),
      ),
      lookupCard(may_read, partition),
      h(
        "div.pair",
        segmentsCard(partition),
        card(
          "Segment and its sparse index",
          null,
          detail.value &&
            segmentPanel(detail.value, {
              now: page.now(),
              floor: lookup.value?.floor,
              first: detail.first,
              go,
            }),
          detail.error && h("div.card-body", errorNotice(detail.error)),
        ),
      ),
      groups.length > 0 && groupsCard(partition, groups),
    ];
  }
  return { title: `${topic} partition ${number}`, stream: topicStream(topic, number, 1), render };
}
