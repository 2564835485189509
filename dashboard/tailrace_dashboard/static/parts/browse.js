// The form that says which records to browse. Its choices live in the URL's parameters.

import { h } from "../dom.js";
import { moment } from "../format.js";
import { searchBox } from "./blocks.js";

// The most partitions that the broker merges into one page.
const MERGED = 64;
const STARTS = { latest: "Newest", earliest: "Oldest", offset: "From offset", time: "From time" };

const option = (value, label) => h("option", { value }, label);
const field = (label, control) => h("label.field", { key: label }, h("span", label), control);
const isEnd = (from) => from === "latest" || from === "earliest";
const startKind = (from) => (isEnd(from) ? from : /^\d+$/.test(from) ? "offset" : "time");
const localTime = (time) => moment(new Date(time).getTime()).slice(0, 19).replace(" ", "T");

function partitionOptions(total) {
  const options = [];
  for (let first = 0; first < total; first += MERGED) {
    const last = Math.min(total, first + MERGED) - 1;
    options.push(
      option(first ? `${first}-${last}` : "", total > MERGED ? `${first} – ${last}` : "All"),
    );
  }
  return [options, Array.from({ length: total }, (_, number) => option(String(number), number))];
}

/** Returns a function that draws the form, given the topic's summary. */
export function browseForm(page) {
  const { partition, from = "latest", search, follow } = page.parameters;
  let kind = startKind(from);
  // Fixed when first needed: a time that moved with the clock would overwrite what is typed.
  let suggested;

  return (summary) => {
    const apply = (form, changes) => {
      const start = form.start.value;
      const typed = form.position?.value.replace(/[\s,_]/g, "");
      const next =
        start === "time" ? new Date(typed).toISOString() : start === "offset" ? typed : start;
      const chosen = {
        partition: form.partition.value,
        search: form.search.value,
        cursor: null,
        direction: null,
      };
      page.go({
        ...chosen,
        from: next === "latest" ? null : next,
        follow: next === "latest" ? follow : null,
        ...changes,
      });
    };
    const onsubmit = (event) => {
      event.preventDefault();
      apply(event.target);
    };
    const onStart = (event) => {
      kind = event.target.value;
      page.redraw();
      if (isEnd(kind)) apply(event.target.form);
    };
    const position = { name: "position", required: true };
    suggested ??= localTime(startKind(from) === "time" ? from : page.now() - 300_000);
    return h(
      "form.card-head.controls",
      { onsubmit },
      field(
        "Partition",
        h(
          "select",
          {
            name: "partition",
            value: partition ?? "",
            onchange: (event) => event.target.form.requestSubmit(),
          },
          partitionOptions(summary.partitions),
        ),
      ),
      field(
        "Start",
        h(
          "select",
          { name: "start", value: kind, onchange: onStart },
          Object.entries(STARTS).map((each) => option(...each)),
        ),
      ),
      kind === "offset" &&
        field(
          "Offset",
          h("input", {
            ...position,
            inputmode: "numeric",
            pattern: "[0-9, _]+",
            value: startKind(from) === "offset" ? from : "",
          }),
        ),
      kind === "time" &&
        field(
          "Local time",
          h("input", { ...position, type: "datetime-local", step: 1, value: suggested }),
        ),
      h(
        "div.grow",
        { key: "search" },
        searchBox("Search keys, values and headers", { name: "search", value: search }),
      ),
      h("button.button.primary", { key: "show" }, "Show"),
      h(
        "button.button",
        {
          key: "follow",
          type: "button",
          "aria-pressed": String(Boolean(follow)),
          onclick: () =>
            page.go({ from: null, cursor: null, direction: null, follow: follow ? null : 1 }),
        },
        h("span.dot", { class: follow ? "good" : "idle" }),
        "Follow live",
      ),
    );
  };
}
