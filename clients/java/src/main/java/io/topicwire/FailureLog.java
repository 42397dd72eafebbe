package io.topicwire;

import static io.topicwire.Pool.LOG;
import static java.lang.System.Logger.Level.ERROR;
import static java.lang.System.Logger.Level.WARNING;

import java.io.PrintWriter;
import java.io.StringWriter;
import java.util.concurrent.TimeUnit;

/**
 * Logs what befalls a consumer's calls, each kind of line at a limited rate, so that an outage does
 * not flood the log.
 */
final class FailureLog {
  private static final int BURST = 5;
  private static final long INTERVAL = TimeUnit.SECONDS.toNanos(10);

  private final Budget failures = new Budget();
  private final Budget deadLetters = new Budget();
  private final Budget overdue = new Budget();
  private final Budget givenUp = new Budget();

  private static final class Budget {
    /** When a whole burst is allowed again. Each line puts that off by the interval. */
    private long fullAt = System.nanoTime();

    private long leftOut;

    /** Returns the words that end the line, or null if the line is to be left out. */
    synchronized String admit() {
      long now = System.nanoTime();
      long debt = Math.max(fullAt - now, 0);
      if (debt > (BURST - 1) * INTERVAL) {
        leftOut++;
        return null;
      }
      String ending = leftOut == 0 ? "" : " (" + leftOut + " similar lines were left out)";
      fullAt = now + debt + INTERVAL;
      leftOut = 0;
      return ending;
    }

    void log(System.Logger.Level level, String line) {
      String ending = admit();
      if (ending != null) {
        LOG.log(level, line + ending);
      }
    }
  }

  void failed(Outcome outcome) {
    var nack = outcome.command().getNack();
    String ending = failures.admit();
    if (ending != null) {
      String line = "the handler failed on " + outcome.blamed();
      try {
        requireShortTrace(outcome.error());
        LOG.log(WARNING, line + ending, outcome.error());
      } catch (Throwable unprintable) {
        LOG.log(WARNING, line + ": " + nack.getReason() + ending);
      }
    }
    if (outcome.error() instanceof Nack choice && choice.isDeadLetter && !nack.getDeadLetter()) {
      String fault = "there is no dead-letter topic, so " + outcome.blamed() + " is retried";
      deadLetters.log(ERROR, "the handler asks for a dead letter, but " + fault);
    }
  }

  void overdue(TopicRecord record) {
    overdue.log(WARNING, "interrupting the handler of " + record + ": it takes too long");
  }

  void givenUp(TopicRecord record) {
    givenUp.log(ERROR, "the handler of " + record + " is given up, since it ignores its interrupt");
  }

  /** Throws if the error, or one of its causes, has a text that is huge or cannot be printed. */
  private static void requireShortTrace(Throwable error) {
    error.printStackTrace(
        new PrintWriter(new StringWriter()) {
          @Override
          public void write(String text) {
            if (text.length() > Outcome.MAX_REASON_BYTES) {
              throw new IllegalArgumentException("the error's text is too long for the log");
            }
          }
        });
  }
}
