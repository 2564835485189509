// CRC-32, for frames and keys, and murmur2, for keys shared with Kafka's Java client.

const TABLE = Uint32Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = crc & 1 ? (crc >>> 1) ^ 0xedb88320 : crc >>> 1;
  return crc;
});

export function crc32(bytes) {
  let crc = ~0;
  for (const byte of bytes) crc = (crc >>> 8) ^ TABLE[(crc ^ byte) & 0xff];
  return ~crc >>> 0;
}

export function murmur2(key) {
  const mix = (number) => Math.imul(number, 0x5bd1e995);
  const rest = key.length % 4;
  let h = 0x9747b28c ^ key.length;
  for (let at = 0; at < key.length - rest; at += 4) {
    const k = mix(key.readUInt32LE(at));
    h = mix(h) ^ mix(k ^ (k >>> 24));
  }
  if (rest) h = mix(h ^ key.readUIntLE(key.length - rest, rest));
  h = mix(h ^ (h >>> 13));
  return (h ^ (h >>> 15)) & 0x7fffffff;
}
