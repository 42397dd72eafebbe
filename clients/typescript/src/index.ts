/** Kafka workers on topicwire. `topicwire/v1/*` has the generated messages and services. */

export { Client, type ClientOptions, type Handler } from "./client.js";
export { Nack, TopicwireError } from "./errors.js";
export type { Logger } from "./log.js";
export { type Header, type Output, TopicRecord } from "./records.js";
export type { Stub } from "./stubs.js";
export type { BatchSubscription, Subscription } from "./subscription.js";
