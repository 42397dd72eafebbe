//! Black-box tests of the binary against real Kafka, with Kafka's Java clients as witnesses.

#![allow(clippy::unwrap_used)]

mod acks;
mod bad_input;
mod bounds;
mod broadcast;
mod chaos;
mod cli;
mod connections;
mod controls;
mod deploy;
mod discovery;
mod endings;
mod examples;
mod fetching;
mod go_client;
mod groups;
mod grpcurl;
mod imports;
mod keys;
mod lag;
mod local;
mod long_jobs;
mod memory;
mod operator;
mod outages;
mod poison_pills;
mod produce;
mod progress;
mod quiet_groups;
mod rebalances;
mod records;
mod released;
mod retries;
mod retry_topic;
mod security;
mod sharing;
mod start;
mod support;
mod telemetry;
mod topics;
mod tree;
mod versions;
