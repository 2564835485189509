// Reads a group member's partitions: fetch, handle, commit, and give back what is revoked.
import { pause, retry, TailraceError, unwrap } from "./errors.mjs";
import { decodeFrames } from "./frames.mjs";
import { keyOf, Membership } from "./membership.mjs";

const LOG_START = 0;
const GAPS = ["OFFSET_REMOVED", "OFFSET_AHEAD", "OFFSETS_DAMAGED", "LOG_TRUNCATED"];
const LOSSES = ["STALE_ASSIGNMENT", "UNKNOWN_TOPIC"];

export class Consumer {
  #member;
  #onGap;
  #inStepWith = null; // The connection whose fetch set matches the claims, if there is one.
  #wake = () => {};
  #stopping = false;

  /**
   * A connection has one fetch set, so a Client can serve one Consumer at a time.
   * `onGap(error, claim, resumeOffset)` is told of lost offsets, and agrees to go on by returning.
   */
  constructor(client, { onGap = (error) => Promise.reject(error), ...options }) {
    this.#onGap = onGap;
    this.#member = new Membership(client, options, () => this.#interrupt());
  }

  /**
   * Awaits `handle(record)` for each record until `stop()`. If it throws, the record is not done:
   * it comes again after a `retriable` error, and any other error ends the run.
   */
  async run(handle) {
    const member = this.#member;
    member.beat();
    try {
      for (let failures = 0; !this.#stopping; ) {
        if (member.error) throw member.error;
        try {
          await this.#read(handle);
          failures = 0;
        } catch (error) {
          if (!error.retriable) throw error;
          this.#inStepWith = null;
          await pause(failures++);
        }
        const revoked = [...member.claims.values()].filter((claim) => claim.revoked);
        await retry(() => this.#commit());
        member.release(revoked);
      }
    } catch (error) {
      await this.#commit().catch(() => {}); // Keep what was done before the error, if possible.
      throw error;
    } finally {
      await member.leave();
    }
  }

  /** Makes `run` finish the record in hand, commit and leave. */
  stop() {
    this.#stopping = true;
    this.#interrupt();
  }

  /** Abandons the present fetch. Its reply may be thrown away, as the next one seeks afresh. */
  #interrupt() {
    this.#inStepWith = null;
    this.#wake({ results: [] });
  }

  async #read(handle) {
    const member = this.#member;
    const connection = await member.connect();
    const reset = this.#inStepWith !== connection;
    this.#inStepWith = connection;
    const claims = [...member.claims.values()];
    if (this.#stopping || member.error || claims.some((claim) => claim.revoked)) {
      return this.#interrupt();
    }
    const seek = reset && member.safe ? claims : [];
    await this.#findStarts(connection, seek.filter((claim) => claim.offset === -1n));
    if (!this.#inStepWith) return;

    const { results } = await new Promise((resolve, reject) => {
      this.#wake = resolve;
      const fetch = { max_wait_ms: 5000, max_bytes: 2 ** 20, reset, drop: [], seek };
      connection.request("Fetch", fetch).then(resolve, reject);
    });
    for (const result of results) {
      if (!this.#inStepWith) return;
      const claim = member.claims.get(keyOf(result));
      if (result.failure) await this.#recover(claim, result);
      else await this.#handOut(claim, result, handle);
    }
  }

  /** A partition with no commit is read from its log start. */
  async #findStarts(connection, claims) {
    if (claims.length === 0) return;
    const queries = claims.map((claim) => ({ ...claim, kind: LOG_START, timestamp: 0n }));
    const { results } = await connection.request("ListOffsets", { queries });
    for (const [i, result] of results.entries()) {
      if (result.failure) await this.#recover(claims[i], result);
      else Object.assign(claims[i], { offset: result.offset, epoch: result.epoch });
    }
  }

  async #handOut(claim, result, handle) {
    const { topic, partition } = claim;
    let epoch;
    for (const { header, records } of decodeFrames(result.frames)) {
      epoch = header.leader_epoch;
      for (const record of records.filter(({ offset }) => offset >= result.offset)) {
        if (!this.#inStepWith || !this.#member.safe) return this.#interrupt();
        await this.#member.busyWith(() => handle({ topic, partition, ...record }));
        Object.assign(claim, { offset: record.offset + 1n, epoch });
      }
    }
    Object.assign(claim, { offset: result.next_offset, epoch });
  }

  async #recover(claim, { failure, next_offset }) {
    const error = TailraceError.from(failure);
    if (GAPS.includes(error.code)) {
      await this.#onGap(error, claim, next_offset);
      Object.assign(claim, { offset: next_offset, epoch: -1 });
      this.#interrupt();
    } else if (error.code === "UNKNOWN_TOPIC") {
      this.#member.release([claim]);
    } else {
      throw error;
    }
  }

  async #commit() {
    const member = this.#member;
    const claims = [...member.claims.values()].filter((claim) => claim.offset !== claim.committed);
    if (claims.length === 0) return;
    const offsets = claims.map((claim) => ({ position: claim, token: claim.token }));
    const { group, member_id } = member;
    const connection = await member.connect();
    const { failures } = await connection.request("Commit", { group, member_id, offsets });
    failures.forEach((failure, i) => {
      if (failure && LOSSES.includes(TailraceError.from(failure).code)) {
        return member.release([claims[i]]);
      }
      unwrap({ failure });
      claims[i].committed = claims[i].offset;
    });
  }
}
