// One record opened in full. `opened` holds the forms chosen, and the whole record if it was cut.

import { h } from "../dom.js";
import { bytes, count, moment } from "../format.js";
import { badge, errorNotice, muted } from "./blocks.js";
import { formsOf, inBrief, inFull, visible } from "./content.js";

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
          h(
            "button",
            { key: each, "aria-pressed": String(each === form), onclick: choose(each) },
            each,
          ),
        ),
      ),
    ),
    inFull(content, form),
  );
}

export function recordPanel(brief, opened, redraw) {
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
        h(
          "dl.headers",
          record.headers.map(({ name, value }) => [
            h("dt", h("code", visible(name))),
            h("dd", inBrief(value)),
          ]),
        ),
        opened.whole?.value?.truncated &&
          h("p.muted", "This record is too large to show whole; tailrace consume reads all of it."),
      ),
      h(
        "div.part",
        h("h3", "Timestamp"),
        h("p", moment(record.timestamp), " ", h("code.muted", record.timestamp)),
      ),
      h(
        "div.part",
        h("h3", "Position"),
        h("p", `Partition ${record.partition}, offset ${count(record.offset)}`),
      ),
    ),
  );
}
