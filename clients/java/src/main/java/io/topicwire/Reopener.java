package io.topicwire;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import io.grpc.ManagedChannel;
import io.topicwire.Subscription.Work;
import java.time.Duration;
import java.time.Instant;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ThreadLocalRandom;

/** Opens one session after another, until the consumer stops. */
final class Reopener {
  static final long FIRST_DELAY_MS = 100;
  static final long LONGEST_DELAY_MS = 5000;

  private final Connector connector;
  private final Work work;
  private final ConsumerStatus status;
  private Member member;

  Reopener(Connector connector, Work work, ConsumerStatus status) {
    this.connector = connector;
    this.work = work;
    this.status = status;
  }

  /** If it has never reached the server, it fails after the timeout, unless that is null. */
  void run(Duration connectTimeout) throws InterruptedException {
    member = new Member(work, status);
    try {
      keepOpen(connectTimeout == null ? Instant.MAX : Instant.now().plus(connectTimeout));
    } finally {
      member.stop();
      status.losePartitions();
    }
  }

  private void keepOpen(Instant giveUpAt) throws InterruptedException {
    boolean hasOpened = false;
    long delay = FIRST_DELAY_MS;
    // What broke a stream after Close, until a later session has committed in its place.
    TopicwireException unfinished = null;
    while (!(status.stop.isDone() && member.lease.settled().isDone())) {
      Instant freshAt = Instant.now().plusMillis(LONGEST_DELAY_MS);
      // A channel of its own has no backoff left from earlier attempts.
      ManagedChannel channel = connector.connect();
      var session = new Session(work, member, status, channel, connector);
      TopicwireException error = run(session, channel);
      // The server gives that reason only once the last commit is stored.
      if (error == null || session.wasClosed && error.reason().equals("SHUTTING_DOWN")) {
        unfinished = session.isOpen ? null : unfinished;
        break;
      }
      status.note(error);
      boolean canTakeOver = member.lease.wasGranted() && error.reason().isEmpty();
      if (session.wasClosed) {
        unfinished = error;
        if (!canTakeOver) {
          break;
        }
      }
      hasOpened |= session.isOpen;
      boolean isUnreachable =
          !hasOpened && error.reason().isEmpty() && Instant.now().isAfter(giveUpAt);
      if (isUnreachable || !connector.mayRetry(error, hasOpened)) {
        throw error;
      }
      if (session.departure == Session.Departure.MOVED && error.reason().isEmpty()) {
        Pool.LOG.log(System.Logger.Level.INFO, "moving to another instance");
        delay = FIRST_DELAY_MS;
        continue;
      }
      boolean awaitsSession = !member.lease.settled().isDone();
      if (session.isOpen || !error.reason().isEmpty() || !awaitsSession) {
        String what = session.isOpen ? "the session has ended" : "no session has opened";
        Pool.LOG.log(System.Logger.Level.WARNING, "{0}: {1}", what, error.getMessage());
      }
      if (session.isOpen && !canTakeOver) {
        member.stop();
        member = new Member(work, status);
      }
      if (member.lease.settled().isDone()) {
        status.losePartitions();
      }
      boolean isFresh =
          session.isOpen && Instant.now().isAfter(freshAt) || !member.lease.settled().isDone();
      delay = isFresh ? FIRST_DELAY_MS : Math.min(2 * delay, LONGEST_DELAY_MS);
      long millis = ThreadLocalRandom.current().nextLong(delay / 2, delay);
      awaitOrStop(new CompletableFuture<>().completeOnTimeout(null, millis, MILLISECONDS));
    }
    if (unfinished != null) {
      Pool.LOG.log(System.Logger.Level.ERROR, "the last commit may not have been stored");
      throw unfinished;
    }
  }

  private TopicwireException run(Session session, ManagedChannel channel) {
    session.start();
    awaitOrStop(session.ended);
    session.close();
    TopicwireException error = session.ended.join();
    session.cleanUp();
    channel.shutdownNow();
    return error;
  }

  private void awaitOrStop(CompletableFuture<?> event) {
    CompletableFuture.anyOf(event, status.stop).join();
    // A stop waits while the place is kept, since only the next session can commit.
    CompletableFuture.anyOf(event, member.lease.settled()).join();
  }
}
