// A frame's body: records to columns and back.
// A record is { offset, timestamp, key, value, headers: [{ name, value }] }, in BigInts, Buffers
// and nulls. Here, an absent column is null.
import { Reader } from "./encoding.mjs";
import { check } from "./errors.mjs";

const intact = (condition, message) => check(condition, "CORRUPT_FRAME", message);
const unlessZero = (numbers) => (numbers.some((number) => number > 0) ? numbers : null);

function nullsAndLengths(items) {
  if (items.every((item) => item === null)) return [null, null];
  const nulls = items.map((item) => (item === null ? 1 : 0));
  return [unlessZero(nulls), items.map((item) => item?.length ?? 0)];
}

function packColumn(numbers) {
  if (numbers === null) return { width: 0, packed: Buffer.alloc(0) };
  const width = [1, 2, 4].find((size) => numbers.every((number) => number < 256 ** size)) ?? 8;
  const packed = Buffer.alloc(width * numbers.length);
  numbers.forEach((number, i) => {
    if (width === 8) packed.writeBigUInt64LE(BigInt(number), i * 8);
    else packed.writeUIntLE(Number(number), i * width, width);
  });
  return { width, packed };
}

/** Writes the canonical form. */
export function encodeBody(records, { base_offset, base_timestamp, last_offset_delta }) {
  const headers = records.flatMap((record) => record.headers);
  const keys = records.map((record) => record.key);
  const values = records.map((record) => record.value);
  const names = headers.map((header) => header.name);
  const headerValues = headers.map((header) => header.value);
  const hasGaps = records.length > 0 && records.length <= last_offset_delta;
  const columns = [
    hasGaps ? records.map((record) => record.offset - base_offset) : null,
    unlessZero(records.map((record) => record.timestamp - base_timestamp)),
    ...nullsAndLengths(keys),
    ...nullsAndLengths(values),
    unlessZero(records.map((record) => record.headers.length)),
    names.length > 0 ? names.map((name) => name.length) : null,
    ...nullsAndLengths(headerValues),
  ].map(packColumn);
  return Buffer.concat([
    Buffer.from(columns.map((column) => column.width)),
    ...columns.map((column) => column.packed),
    ...[...keys, ...values, ...names, ...headerValues].filter((item) => item !== null),
  ]);
}

function readColumn(reader, width, length) {
  intact([0, 1, 2, 4, 8].includes(width), "a column's width is not valid");
  if (width === 0) return null;
  const packed = reader.take(width * length);
  return Array.from({ length }, (_, i) =>
    width === 8 ? packed.readBigUInt64LE(i * 8) : BigInt(packed.readUIntLE(i * width, width)));
}

function readItems(reader, length, nulls, lengths) {
  return Array.from({ length }, (_, i) => {
    const item = lengths && reader.take(Number(lengths[i])); // A null's length counts too.
    return nulls?.[i] ? null : item;
  });
}

/** Makes the specification's checks 7 to 10. */
export function decodeBody(body, header) {
  const reader = new Reader(body, "CORRUPT_FRAME");
  const count = header.record_count;
  const widths = [...reader.take(10)];
  const [offsets, times, keyNulls, keyLengths, valueNulls, valueLengths, headerCounts] =
    widths.slice(0, 7).map((width) => readColumn(reader, width, count));
  const headerCount = Number(headerCounts?.reduce((sum, each) => sum + each, 0n) ?? 0);
  intact(headerCount <= 2 ** 20, "there are too many headers");
  const [nameLengths, headerNulls, headerLengths] =
    widths.slice(7).map((width) => readColumn(reader, width, headerCount));
  intact(nameLengths || headerCount === 0, "the headers have no names");

  const keys = readItems(reader, count, keyNulls, keyLengths);
  const values = readItems(reader, count, valueNulls, valueLengths);
  const names = readItems(reader, headerCount, null, nameLengths);
  const headers = readItems(reader, headerCount, headerNulls, headerLengths)
    .map((value, i) => ({ name: names[i], value }));
  intact(reader.left === 0, "the lengths do not add up to the body");

  const inOrder = (delta, i) => delta > (offsets[i - 1] ?? -1) && delta <= header.last_offset_delta;
  intact(offsets?.every(inOrder) ?? true, "the offsets are out of order");
  const latest = times?.reduce((most, each) => (each > most ? each : most), 0n) ?? 0n;
  intact(header.base_timestamp + latest === header.max_timestamp, "max_timestamp is wrong");

  let nextHeader = 0;
  return keys.map((key, i) => ({
    offset: header.base_offset + (offsets?.[i] ?? BigInt(i)),
    timestamp: header.base_timestamp + (times?.[i] ?? 0n),
    key,
    value: values[i],
    headers: headers.slice(nextHeader, (nextHeader += Number(headerCounts?.[i] ?? 0))),
  }));
}
