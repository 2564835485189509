// The field types. Each has `read(reader)`, and `write(value)`, which returns a Buffer.
import { check, TailraceError } from "./errors.mjs";

export class Reader {
  constructor(buffer, code = "MALFORMED") {
    Object.assign(this, { buffer, code, at: 0 });
  }

  get left() {
    return this.buffer.length - this.at;
  }

  take(length) {
    check(length <= this.left, this.code, "a field runs past the end");
    return this.buffer.subarray(this.at, (this.at += length));
  }
}

const integer = (size, name) => ({
  read: (reader) => reader.take(size)[`read${name}`](),
  write(value) {
    const buffer = Buffer.alloc(size);
    buffer[`write${name}`](value);
    return buffer;
  },
});

export const u16 = integer(2, "UInt16LE");
export const i16 = integer(2, "Int16LE");
export const u32 = integer(4, "UInt32LE");
export const i32 = integer(4, "Int32LE");
export const i64 = integer(8, "BigInt64LE"); // Always a BigInt: ids do not fit a double.

export const bool = {
  read: (reader) => reader.take(1)[0] !== 0,
  write: (value) => Buffer.of(value ? 1 : 0),
};

export const bytes = {
  read: (reader) => reader.take(u32.read(reader)),
  write: (value) => Buffer.concat([u32.write(value.length), value]),
};

const utf8 = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

export const string = {
  read(reader) {
    const text = bytes.read(reader);
    try {
      return utf8.decode(text);
    } catch {
      throw new TailraceError("MALFORMED", "a string is not UTF-8");
    }
  },
  write: (value) => bytes.write(Buffer.from(value)),
};

export const optional = (type) => ({
  read: (reader) => (bool.read(reader) ? type.read(reader) : null),
  write: (value) =>
    value == null ? bool.write(false) : Buffer.concat([bool.write(true), type.write(value)]),
});

export const array = (type) => ({
  read(reader) {
    const length = u32.read(reader);
    check(length <= 65_536, "MALFORMED", "an array is too long");
    return Array.from({ length }, () => type.read(reader));
  },
  write: (items) => Buffer.concat([u32.write(items.length), ...items.map(type.write)]),
});

/** Named fields in order, with no length of their own. Other properties are not written. */
export const fields = (types) => ({
  read: (reader) =>
    Object.fromEntries(Object.entries(types).map(([name, type]) => [name, type.read(reader)])),
  write: (value) =>
    Buffer.concat(Object.entries(types).map(([name, type]) => type.write(value[name]))),
});

/** Fields behind a length. A reader of its own bounds them, and skips those of later releases. */
export const struct = (types) => ({
  read: (reader) => fields(types).read(new Reader(bytes.read(reader))),
  write: (value) => bytes.write(fields(types).write(value)),
});
