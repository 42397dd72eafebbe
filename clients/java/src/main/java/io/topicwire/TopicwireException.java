package io.topicwire;

import io.grpc.Metadata;
import io.grpc.Status;
import io.topicwire.v1.Problem;

/** A failed call. */
public final class TopicwireException extends RuntimeException {
  private static final long serialVersionUID = 1;
  private static final Metadata.Key<String> REASON =
      Metadata.Key.of("topicwire-reason", Metadata.ASCII_STRING_MARSHALLER);

  private final Status.Code code;
  private final String reason;

  TopicwireException(Status.Code code, String reason, String message, Throwable cause) {
    super((reason.isEmpty() ? code : reason) + ": " + message, cause);
    this.code = code;
    this.reason = reason;
  }

  static TopicwireException from(Status status, Metadata trailers, String address) {
    String reason = trailers == null ? null : trailers.get(REASON);
    if (reason != null) {
      return new TopicwireException(status.getCode(), reason, status.getDescription(), null);
    }
    String cause = status.getCause() == null ? "" : ": " + status.getCause().getMessage();
    String message = address + ": " + status.getDescription() + cause;
    return new TopicwireException(status.getCode(), "", message, status.getCause());
  }

  static TopicwireException from(Status.Code code, Problem problem) {
    return new TopicwireException(code, problem.getReason(), problem.getMessage(), null);
  }

  public Status.Code code() {
    return code;
  }

  /** The server's, such as ACCESS_DENIED. Empty if it gave none. */
  public String reason() {
    return reason;
  }

  public boolean isRetriable() {
    return switch (code) {
      case UNAVAILABLE, RESOURCE_EXHAUSTED, ABORTED -> true;
      // What gRPC makes of a stream that the network or a proxy has broken.
      case INTERNAL, UNKNOWN, CANCELLED -> reason.isEmpty();
      default -> false;
    };
  }
}
