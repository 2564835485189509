// The envelope: messages to bytes, and a stream of bytes to messages.
import { bytes, fields, Reader, u16, u32 } from "./encoding.mjs";
import { check } from "./errors.mjs";
import { MESSAGES } from "./schema.mjs";

const NAMES = new Map(Object.entries(MESSAGES).map(([name, [id]]) => [id, name]));

export function encodeMessage(type, correlationId, values) {
  const [id, types] = MESSAGES[type];
  const parts = [u16.write(id), u32.write(correlationId), fields(types).write(values)];
  return bytes.write(Buffer.concat(parts));
}

function decodeMessage(reader) {
  const typeId = u16.read(reader);
  const correlationId = u32.read(reader);
  const type = NAMES.get(typeId) ?? null;
  return { type, typeId, correlationId, values: type && fields(MESSAGES[type][1]).read(reader) };
}

export class MessageDecoder {
  #chunks = [];
  #size = 0;
  #length = null; // Of the message under way, once its first four bytes are in.

  constructor(maxBytes = 2 ** 31 - 1) {
    this.maxBytes = maxBytes;
  }

  /** Yields the messages that `chunk` completes. */
  *push(chunk) {
    this.#chunks.push(chunk);
    this.#size += chunk.length;
    while (this.#size >= (this.#length ?? 4)) {
      const reader = new Reader(this.#take(this.#length ?? 4));
      if (this.#length === null) {
        this.#length = u32.read(reader);
        check(this.#length >= 6, "MALFORMED", "a message is too short");
        check(this.#length <= this.maxBytes, "TOO_LARGE", "a message is too long");
      } else {
        this.#length = null;
        yield decodeMessage(reader);
      }
    }
  }

  #take(length) {
    const all = this.#chunks.length === 1 ? this.#chunks[0] : Buffer.concat(this.#chunks);
    this.#chunks = [all.subarray(length)];
    this.#size -= length;
    return all.subarray(0, length);
  }
}
