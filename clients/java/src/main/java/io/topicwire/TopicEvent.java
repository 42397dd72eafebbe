package io.topicwire;

import io.topicwire.v1.Topic;

/** One event of {@link Client#watchTopics}. The topic is empty in SYNCED. */
public record TopicEvent(Kind kind, Topic topic) {
  /** A watch gives each topic as EXISTING, then SYNCED, and then the changes. */
  public enum Kind {
    EXISTING,
    SYNCED,
    CREATED,
    CHANGED,
    DELETED
  }
}
