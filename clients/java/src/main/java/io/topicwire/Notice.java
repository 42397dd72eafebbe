package io.topicwire;

/**
 * Something that the session survives. The last three are null unless it is about them.
 *
 * @param reason a word such as RECORDS_EXPIRED
 */
public record Notice(String reason, String message, String topic, Integer partition, Long offset) {
  static Notice of(io.topicwire.v1.Notice notice) {
    return new Notice(
        notice.getProblem().getReason(),
        notice.getProblem().getMessage(),
        notice.getTopic().isEmpty() ? null : notice.getTopic(),
        notice.hasPartition() ? notice.getPartition() : null,
        notice.hasOffset() ? notice.getOffset() : null);
  }
}
