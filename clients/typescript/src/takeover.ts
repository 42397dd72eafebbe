import type { MessageInitShape } from "@bufbuild/protobuf";

import type { Checkpoint, TakeoverSchema } from "./generated/topicwire/v1/consumer_pb.js";
import type { Partition } from "./partitions.js";

export const TICK_MS = 250;
/** In leases: how long a stream may be silent at first, and how long headers may take in a hurry. */
const FIRST_PATIENCE = 0.5;
const HURRY = 0.1;

/**
 * What the server has sent since its last Checkpoint, and the acks that it has yet to count. With
 * these the next session takes the place of the last.
 */
export class Journal {
  #receipts: Uint8Array[] = [];
  #ackedIds: number[] = [];

  receive(receipt: Uint8Array): void {
    this.#receipts.push(receipt);
  }

  ack(id: number): void {
    this.#ackedIds.push(id);
  }

  checkpoint({ receipt, ackedCount }: Checkpoint): void {
    this.#receipts = [receipt];
    this.#ackedIds = this.#ackedIds.slice(Number(ackedCount));
  }

  takeover(heldIds: bigint[], partitions: Partition[]): MessageInitShape<typeof TakeoverSchema> {
    return {
      receipts: Buffer.concat(this.#receipts),
      ackedIds: this.#ackedIds.map(BigInt),
      heldIds,
      partitions,
    };
  }
}

/** Leaves a stream that is silent, and tells when the place may be another's. */
export class Lease {
  /** It is zero until a session has opened with takeover. */
  durationMs = 0;
  #renewedAt = 0;
  #isOpen = false;
  #hasLapsed = false;
  #leave?: () => void;
  /** It grows by ticks, so that a blocked event loop does not look like a silent server. */
  #silenceMs = 0;
  /** A stream may be silent for this many leases. */
  #patience = FIRST_PATIENCE;
  /** For this long, the first patience would have been enough. */
  #calmMs = 0;
  #isHurried = false;

  constructor(
    private readonly onLapse: () => void,
    private readonly onReturn: () => void,
  ) {}

  get hasLapsed(): boolean {
    return this.#hasLapsed;
  }

  /** Whether the place is kept for a session that has yet to open. */
  get awaitsSession(): boolean {
    return this.durationMs > 0 && !this.#isOpen && !this.#hasLapsed;
  }

  beginStream(leave: () => void): void {
    this.#leave = leave;
    this.#silenceMs = this.#calmMs = 0;
    // A load balancer may send this stream to the same frozen instance as the last.
    this.#isHurried = this.#patience > FIRST_PATIENCE && this.awaitsSession;
  }

  onHeaders(): void {
    this.#isHurried = false;
  }

  grant(durationMs: number): void {
    this.durationMs = durationMs;
    this.#isOpen = true;
  }

  renew(): void {
    this.#silenceMs = 0;
    if (!this.#isOpen) return;
    this.#renewedAt = performance.now();
    if (this.#hasLapsed) {
      this.#hasLapsed = false;
      this.onReturn();
    }
  }

  endStream(wasSilent: boolean): void {
    // A slow link or a slow Open must get through in the end.
    if (!this.#isHurried) this.#patience = wasSilent ? 2 * this.#patience : FIRST_PATIENCE;
    this.#leave = undefined;
    this.#isOpen = false;
  }

  tick(): void {
    if (this.durationMs === 0) return;
    this.#silenceMs += TICK_MS;
    // Without a session the server's clock runs, so the next tick must not come too late.
    const ageMs = this.#isOpen ? this.#silenceMs : performance.now() + TICK_MS - this.#renewedAt;
    if (ageMs >= this.durationMs && !this.#hasLapsed) {
      this.#hasLapsed = true;
      this.onLapse();
    }
    this.#calmMs = this.#silenceMs < FIRST_PATIENCE * this.durationMs ? this.#calmMs + TICK_MS : 0;
    if (this.#calmMs >= this.durationMs) this.#patience = FIRST_PATIENCE;
    const patience = this.#isHurried ? HURRY : this.#patience;
    if (this.#silenceMs >= patience * this.durationMs) this.#leave?.();
  }
}
