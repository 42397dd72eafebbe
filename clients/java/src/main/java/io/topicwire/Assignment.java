package io.topicwire;

/**
 * A partition that a consumer has just been given.
 *
 * @param offset where it begins, unless the callback returns another offset
 * @param topicId it changes when a topic is deleted and created again, which makes stored offsets
 *     wrong
 */
public record Assignment(Partition partition, long offset, String topicId) {}
