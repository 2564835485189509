// The specification's tables of structs and messages. Field order is wire order.
import { array, bool, bytes, i32, i64, optional, string, struct, u16, u32 } from "./encoding.mjs";

const FAILURE = { code: u16, retriable: bool, message: string };
const PARTITION = { topic_id: i64, partition: i32 };
const failure = optional(struct(FAILURE));
const strings = array(string);
const structs = (types) => array(struct(types));

const node = struct({ node_id: i32, port: u16, host: string });
const position = struct({ ...PARTITION, offset: i64, epoch: i32 });
const claim = struct({ ...PARTITION, token: i64 });
const settings = structs({ name: string, value: optional(string) });
const summary = struct({
  name: string, protocol: string, state: string, members: i32, lag: optional(i64),
});

export const MESSAGES = {
  Failure: [0x8000, FAILURE],
  Done: [0x8001, {}],
  Hello: [0x0002, {
    protocol: string, min_version: u16, max_version: u16, features: strings, client_name: string,
    user: optional(string), password: optional(string),
  }],
  Welcome: [0x8002, {
    version: u16, node_id: i32, max_request_bytes: u32, max_batch_bytes: u32,
    max_uncompressed_bytes: u32, max_in_flight: u32, features: strings, cluster_id: string,
    software: string,
  }],
  Metadata: [0x0003, { topics: optional(strings), create: bool }],
  Routes: [0x8003, {
    nodes: array(node),
    topics: structs({ name: string, topic_id: i64, leaders: array(i32), failure }),
  }],
  CreateTopic: [0x0004, { name: string, partitions: optional(i32), settings }],
  AlterTopic: [0x0005, { name: string, partitions: optional(i32), settings }],
  DeleteTopic: [0x0006, { name: string }],
  DescribeTopic: [0x0007, { name: string }],
  TopicState: [0x8007, {
    name: string, topic_id: i64,
    settings: structs({ name: string, value: string, is_default: bool }),
    partitions: structs({
      partition: i32, leader: i32, log_start: i64, high_watermark: i64, log_end: i64,
      size_bytes: i64, segments: i32, problems: strings,
    }),
  }],
  DeleteRecords: [0x0008, { ...PARTITION, before: i64 }],
  NewProducer: [0x0009, {}],
  ProducerId: [0x8009, { producer_id: i64 }],
  Produce: [0x000a, { batches: structs({ ...PARTITION, oldest: bool, frame: bytes }) }],
  Produced: [0x800a, { results: structs({ base_offset: i64, failure }) }],
  Fetch: [0x000b, {
    max_wait_ms: u32, max_bytes: u32, reset: bool, drop: structs(PARTITION), seek: array(position),
  }],
  Fetched: [0x800b, {
    results: structs({
      ...PARTITION, offset: i64, next_offset: i64, high_watermark: i64, frames: bytes, failure,
    }),
  }],
  ListOffsets: [0x000c, { queries: structs({ ...PARTITION, kind: u16, timestamp: i64 }) }],
  Offsets: [0x800c, { results: structs({ offset: i64, epoch: i32, failure }) }],
  FindCoordinator: [0x000d, { group: string }],
  Coordinator: [0x800d, { node }],
  Heartbeat: [0x000e, {
    version: i64, session_timeout_ms: u32, processing_timeout_ms: u32, busy_ms: u32,
    max_wait_ms: u32, group: string, member_id: string, topics: strings, claims: array(claim),
  }],
  Assignment: [0x800e, {
    version: i64,
    grants: structs({ ...PARTITION, token: i64, offset: i64, epoch: i32, topic: string }),
    losses: structs({ claim, reason: string }),
  }],
  Commit: [0x000f, {
    group: string, member_id: string, offsets: structs({ position, token: i64 }),
  }],
  Committed: [0x800f, { failures: array(failure) }],
  Leave: [0x0010, { group: string, member_id: string }],
  ListGroups: [0x0011, {}],
  GroupList: [0x8011, { groups: array(summary) }],
  DescribeGroup: [0x0012, { group: string }],
  GroupState: [0x8012, {
    summary,
    members: structs({ member_id: string, client_name: string, address: string, topics: strings }),
    partitions: structs({
      topic: string, partition: i32, log_start: i64, high_watermark: i64,
      committed: optional(i64), lag: optional(i64), member_id: optional(string),
    }),
    rebalances: structs({ time: i64, reason: string }),
  }],
  SeekGroup: [0x0013, { group: string, positions: array(position) }],
  DeleteGroup: [0x0014, { group: string }],
};
