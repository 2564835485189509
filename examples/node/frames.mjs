// Frames: a header, checksums and compression around a body of columns.
import { deflateSync, inflateSync } from "node:zlib";
import { decodeBody, encodeBody } from "./columns.mjs";
import { fields, i16, i32, i64, Reader, u16, u32 } from "./encoding.mjs";
import { check, TailraceError } from "./errors.mjs";
import { crc32 } from "./hashes.mjs";

export const ZLIB = 1;
const MAGIC = Buffer.from("f7544c52", "hex");
const HEADER = fields({ // Bytes 8 to 95.
  version: u16, header_bytes: u16, flags: u16, producer_epoch: i16, body_bytes: u32,
  uncompressed_bytes: u32, body_crc: u32, record_count: u32, last_offset_delta: u32,
  first_sequence: i32, base_timestamp: i64, max_timestamp: i64, producer_id: i64,
  base_offset: i64, append_time: i64, durable_offset: i64, leader_epoch: i32, segment_tag: u32,
});

/** `given` holds the header fields that differ from those of a plain frame with no producer. */
export function encodeFrame(records, given = {}) {
  const times = records.map((record) => record.timestamp).sort((a, b) => Number(a - b));
  const header = {
    version: 1, header_bytes: 96, flags: 0, producer_id: -1n, producer_epoch: 0, first_sequence: 0,
    record_count: records.length, last_offset_delta: records.length - 1,
    base_timestamp: times[0], max_timestamp: times.at(-1),
    base_offset: 0n, append_time: 0n, durable_offset: 0n, leader_epoch: 0, segment_tag: 0,
    ...given,
  };
  const plain = encodeBody(records, header);
  const body = header.flags === ZLIB ? deflateSync(plain) : plain;
  const packed = HEADER.write({
    ...header, body_bytes: body.length, uncompressed_bytes: plain.length, body_crc: crc32(body),
  });
  return Buffer.concat([MAGIC, u32.write(crc32(packed)), packed, body]);
}

function inflate(body, length) {
  try {
    const { buffer, engine } = inflateSync(body, { info: true, maxOutputLength: length });
    if (engine.bytesWritten < body.length) throw new Error("bytes follow the stream");
    return buffer;
  } catch (error) {
    throw new TailraceError("CORRUPT_FRAME", `the body is not valid zlib: ${error.message}`);
  }
}

/** Yields { header, records } for frames that lie back to back. Makes checks 1 to 6. */
export function* decodeFrames(buffer, maxUncompressedBytes = 2 ** 30) {
  const reader = new Reader(buffer, "CORRUPT_FRAME");
  while (reader.left > 0) {
    const [magic, crc, packed] = [reader.take(4), u32.read(reader), reader.take(88)];
    check(magic.equals(MAGIC) && crc === crc32(packed), "CORRUPT_FRAME", "the header is damaged");
    const { version, header_bytes, ...header } = HEADER.read(new Reader(packed));
    const { flags, record_count, last_offset_delta, uncompressed_bytes } = header;
    check(version === 1 && header_bytes === 96 && flags <= ZLIB, "UNSUPPORTED", "a newer frame");
    check(record_count <= Math.min(2 ** 20, last_offset_delta + 1) && last_offset_delta < 2 ** 31,
      "CORRUPT_FRAME", "the record count or the span is out of bounds");
    const body = reader.take(header.body_bytes);
    check(crc32(body) === header.body_crc, "CORRUPT_FRAME", "the body is damaged");
    check(uncompressed_bytes <= maxUncompressedBytes, "TOO_LARGE", "the body is too large");
    const plain = flags === ZLIB ? inflate(body, uncompressed_bytes) : body;
    check(plain.length === uncompressed_bytes, "CORRUPT_FRAME", "the body has the wrong length");
    yield { header, records: decodeBody(plain, header) };
  }
}
