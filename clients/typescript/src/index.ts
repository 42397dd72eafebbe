/** Kafka workers on topicwire. `topicwire/v1/*` has the generated messages and services. */

export {
  type Call,
  Client,
  type ClientOptions,
  type Handler,
  type Interceptor,
  type NewTopic,
} from "./client.js";
export type { Consumer } from "./consumer.js";
export { Nack, TopicwireError } from "./errors.js";
export { stringify } from "./json.js";
export type { Logger } from "./log.js";
export type { Assignment, Notice, Partition, PartitionOffset } from "./partitions.js";
export { type Header, type Output, TopicRecord } from "./records.js";
export type { Stub } from "./stubs.js";
export type { BatchSubscription, Subscription } from "./subscription.js";
export type { TopicEvent } from "./watching.js";
