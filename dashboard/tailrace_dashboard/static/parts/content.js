// Shows a key, a value or a header's value as text, JSON or hex.

import { h } from "../dom.js";
import { muted } from "./blocks.js";

const HEX_BYTES = 65_536;
const COLOURED_TOKENS = 5000;
const MAX_INDENT = 40;
const JSON_TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/gs;
// Controls and direction overrides would be invisible, or would reorder the text around them.
const INVISIBLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

const hex = (number, width = 2) => number.toString(16).padStart(width, "0");
export const visible = (text) =>
  text.replace(INVISIBLE, (found) => `\\u${hex(found.charCodeAt(0), 4)}`);

function bytesOf({ text, base64 }) {
  if (text !== undefined) return new TextEncoder().encode(text);
  return Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
}

function isJson({ text }) {
  try {
    JSON.parse(text);
    return true;
  } catch {
    return false;
  }
}

/** The forms in which `content` can be shown, best first. */
export function formsOf(content) {
  if (content.text === undefined) return ["Hex", "Text"];
  return isJson(content) ? ["JSON", "Text", "Hex"] : ["Text", "Hex"];
}

// Lays the source's own tokens out afresh. No number is ever parsed, so none is rounded.
function indented(text) {
  const tokens = text.match(JSON_TOKEN);
  const parts = [];
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  tokens.forEach((token, at) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (token === "{" || token === "[" || token === ",") parts.push(token + newLine());
    else if (token === "}" || token === "]") parts.push(newLine() + token);
    else if (token === ":") parts.push(": ");
    else if (tokens.length > COLOURED_TOKENS) parts.push(visible(token));
    else {
      const kind = tokens[at + 1] === ":" ? "name" : token[0] === '"' ? "string" : "literal";
      parts.push(h("span", { class: `json-${kind}` }, visible(token)));
    }
  });
  return tokens.length > COLOURED_TOKENS ? parts.join("") : parts;
}

function hexDump(data) {
  const lines = [];
  for (let at = 0; at < Math.min(data.length, HEX_BYTES); at += 16) {
    const row = [...data.subarray(at, at + 16)];
    const codes = row.map((byte) => hex(byte)).join(" ");
    const letters = row.map((byte) => (byte >= 32 && byte < 127 ? String.fromCharCode(byte) : "."));
    lines.push(`${hex(at, 6)}  ${codes.padEnd(47)}  ${letters.join("")}`);
  }
  if (data.length > HEX_BYTES) lines.push("…");
  return lines.join("\n");
}

export function inFull(content, form) {
  if (form === "JSON") return h("pre.content", { key: form }, indented(content.text));
  if (form === "Hex") return h("pre.content.hex", { key: form }, hexDump(bytesOf(content)));
  const text = content.text ?? new TextDecoder().decode(bytesOf(content));
  return h("pre.content", { key: form }, visible(text));
}

/** On one line. Null, empty and binary each look different from any text. */
export function inBrief(content) {
  if (content === null) return h("em", muted("null"));
  if (content.size === 0) return h("em", muted("empty"));
  const more = content.truncated ? "…" : "";
  if (content.text !== undefined) return h("code", visible(content.text), more);
  const codes = [...bytesOf(content)].map((byte) => hex(byte)).join(" ");
  return [h("span.badge", "hex"), " ", h("code", codes, more)];
}
