// How a group's state and lag are put into words.

import { h } from "../dom.js";
import { compact, count, duration, NONE } from "../format.js";
import { badge, muted } from "./blocks.js";
import { sparkline } from "./chart.js";

const STATE_TONES = { stable: "good", rebalancing: "warn" };

export const stateBadge = ({ state }) => badge(state, STATE_TONES[state]);

export const lagText = (lag) => (lag === null ? h("em", muted("no commit")) : count(lag));

// A group that keeps up still has lag between its commits, so that is not called falling behind.
function course({ lag, lag_rate, seconds_to_clear, members }) {
  if (lag === null) return { text: NONE, rank: null };
  if (lag === 0) return { text: "caught up", tone: "good", rank: 0 };
  if (members === 0) return { text: "no members", tone: "warn", rank: Infinity };
  if (seconds_to_clear !== null) {
    return { text: duration(Math.max(1, seconds_to_clear)), tone: "good", rank: seconds_to_clear };
  }
  if (lag_rate === null) return { text: "measuring", rank: null };
  if (lag_rate > 0) return { text: "falling behind", tone: "bad", rank: Infinity };
  return { text: "steady", rank: Number.MAX_VALUE };
}

export const clearRank = (group) => course(group).rank;

export function timeToClear(group) {
  const { text, tone } = course(group);
  return h("span", { class: tone ? `text-${tone}` : "muted" }, text);
}

export const trend = (group) => sparkline(group.trend, course(group).tone);

export function lagRate({ lag_rate }) {
  if (lag_rate === null) return NONE;
  return `${lag_rate > 0 ? "+" : lag_rate < 0 ? "−" : ""}${compact(Math.abs(lag_rate))}/s`;
}
