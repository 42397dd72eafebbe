import type { Connector } from "./connection.js";
import { TopicwireError } from "./errors.js";
import type { Open } from "./generated/topicwire/v1/consumer_pb.js";
import { Member } from "./member.js";
import type { Work } from "./pool.js";
import { Session } from "./session.js";
import type { Status } from "./status.js";

export const FIRST_DELAY_MS = 100;
export const LONGEST_DELAY_MS = 5000;

/** Opens one session after another, until the consumer stops. It fails at `giveUpAt` if it has never reached the server. */
export async function keepOpen(
  connector: Connector,
  open: Open,
  work: Work,
  status: Status,
  giveUpAt: number,
): Promise<void> {
  const stop = status.stop.signal;
  let [hasOpened, delayMs] = [false, FIRST_DELAY_MS];
  let member = (status.member = new Member(open, work, stop));
  // What broke a stream after Close, until a later session has committed in its place.
  let unfinished: TopicwireError | undefined;
  try {
    while (!member.isStopping) {
      const session = new Session(open, member, status, () => connector.probe());
      const began = performance.now();
      const error = await run(connector, session);
      if (!error && session.isOpen) unfinished = undefined;
      if (!error || member.fault) break;
      status.lastError = error;
      const canTakeOver = member.lease.durationMs > 0 && !error.reason;
      if (session.hasSentClose) {
        // Any other end means that the last commit may not have been stored.
        unfinished = error.reason === "SHUTTING_DOWN" ? undefined : error;
        if (!canTakeOver) break;
      }
      hasOpened ||= session.isOpen;
      const isUnreachable = !hasOpened && !error.reason && performance.now() > giveUpAt;
      if (isUnreachable || !connector.mayRetry(error, hasOpened)) throw error;
      if (session.departure === "moved" && !error.reason) {
        work.logger.info?.("topicwire: moving to another instance");
        delayMs = FIRST_DELAY_MS;
        continue;
      }
      if (session.isOpen) {
        work.logger.warn("topicwire: the session has ended:", error.message);
      } else if (error.reason || !member.lease.awaitsSession) {
        work.logger.warn("topicwire: no session has opened:", error.message);
      }
      if (session.isOpen && !canTakeOver) {
        await member.stop();
        if (member.fault) break;
        status.member = member = new Member(open, work, stop);
      }
      if (!member.lease.awaitsSession) status.losePartitions();
      const isOld = performance.now() - began > LONGEST_DELAY_MS;
      const isFresh = (session.isOpen && isOld) || member.lease.awaitsSession;
      delayMs = isFresh ? FIRST_DELAY_MS : Math.min(2 * delayMs, LONGEST_DELAY_MS);
      await member.pause((delayMs * (1 + Math.random())) / 2);
    }
  } finally {
    await member.stop();
    status.losePartitions();
  }
  if (member.fault) throw member.fault;
  if (unfinished) throw unfinished;
}

/** Resolves to the status of a stream that has not ended well. */
async function run(connector: Connector, session: Session): Promise<TopicwireError | undefined> {
  let connection;
  try {
    connection = connector.connect();
    await session.run(connection);
    return undefined;
  } catch (error) {
    if (error instanceof TopicwireError) return error;
    throw error;
  } finally {
    connection?.client.close();
  }
}
