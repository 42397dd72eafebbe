package io.topicwire;

import static java.lang.System.Logger.Level.WARNING;
import static java.util.concurrent.TimeUnit.NANOSECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import io.topicwire.Subscription.Work;
import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.Comparator;
import java.util.List;

/** Looks after the calls that take long. The pool's lock guards it. */
final class Watch {
  private static final long SLOW_CALL = SECONDS.toNanos(30);

  private final long limit;
  private final FailureLog log;

  /** When it last logged the slow calls. */
  private long warnedAt = System.nanoTime();

  Watch(Work work) {
    limit = NANOSECONDS.convert(work.maxProcessingTime());
    log = work.log();
  }

  /** Cancels the runners that are overdue, and returns those that are to be given up. */
  List<Runner> check(Collection<Runner> runners) {
    long now = System.nanoTime();
    List<Runner> slow = new ArrayList<>();
    List<Runner> lost = new ArrayList<>();
    for (Runner runner : runners) {
      if (runner.thread == null) {
        continue;
      } else if (runner.giveUpAt == null && now - runner.began >= limit) {
        log.overdue(runner.first());
        runner.giveUpAt = now + Math.min(Session.HANDLER_GRACE.toNanos(), limit);
        runner.cancel(Runner.Cancellation.OVERDUE);
      } else if (runner.giveUpAt != null && now - runner.giveUpAt >= 0) {
        log.givenUp(runner.first());
        lost.add(runner);
        continue;
      }
      if (now - runner.began >= SLOW_CALL) {
        slow.add(runner);
      }
    }
    warnOf(slow, now);
    return lost;
  }

  /** Logs one line for all the slow calls, if one of them is new or has doubled its time. */
  private void warnOf(List<Runner> slow, long now) {
    if (now - warnedAt < SLOW_CALL || slow.stream().noneMatch(it -> isDue(it, now))) {
      return;
    }
    warnedAt = now;
    Runner oldest = Collections.max(slow, Comparator.comparingLong(it -> now - it.began));
    long seconds = NANOSECONDS.toSeconds(now - oldest.began);
    String line = "the handler of " + oldest.first() + " has been running for " + seconds + " s";
    Pool.LOG.log(WARNING, line + (slow.size() > 1 ? ", the oldest of " + slow.size() : ""));
  }

  private boolean isDue(Runner runner, long now) {
    long ageAtLastLine = warnedAt - runner.began;
    return ageAtLastLine < SLOW_CALL || now - runner.began >= 2 * ageAtLastLine;
  }
}
