//! Reads Kafka's replies in the relays, and puts errors in place of those to stored writes.

use std::collections::BTreeMap;

use bytes::{Buf, Bytes};
use kafka_protocol::{ResponseError, messages::ProduceResponse, protocol::Decodable};

use super::run::Run;
use crate::support::{KafkaReply, comes_true};

pub const PRODUCE: i16 = 0;
pub const FETCH: i16 = 1;
const OFFSET_COMMIT: i16 = 8;

/// A broker may give any of these for a write that it has stored. They are dealt from the end.
const PRODUCE_ERRORS: [ResponseError; 4] = [
    ResponseError::UnknownServerError,
    ResponseError::NotLeaderOrFollower,
    ResponseError::NotEnoughReplicasAfterAppend,
    ResponseError::RequestTimedOut,
];
const COMMIT_ERRORS: [ResponseError; 4] = [
    ResponseError::UnknownServerError,
    ResponseError::NotCoordinator,
    ResponseError::CoordinatorNotAvailable,
    ResponseError::RequestTimedOut,
];

/// For a reply to Produce or Fetch, in a flexible version.
pub fn is_throttled(reply: &KafkaReply) -> bool {
    let mut body = &reply.body[1..];
    let throttle_ms = if reply.api_key == FETCH {
        body.get_i32()
    } else {
        let response = ProduceResponse::decode(&mut Bytes::copy_from_slice(body), reply.version);
        response.unwrap().throttle_time_ms
    };
    throttle_ms > 0
}

/// The first topic of a reply to Produce or OffsetCommit, and where its first partition's error code
/// lies. Each count and length here takes one byte.
fn first_outcome(reply: &KafkaReply) -> (String, usize) {
    assert!((9..=12).contains(&reply.version), "the layout may differ");
    let topics = if reply.api_key == OFFSET_COMMIT { 5 } else { 1 };
    let name = topics + 2;
    let partitions = name + usize::from(reply.body[name - 1]) - 1;
    let topic = String::from_utf8(reply.body[name..partitions].into()).unwrap();
    (topic, partitions + 1 + size_of::<i32>())
}

impl Run<'_> {
    /// Returns whether stored commits, dead letters and retries have each had every error.
    pub async fn answer_stored_writes_with_errors(&self) -> bool {
        let written = [
            Some(&*self.dead_letters),
            self.retry_topic.as_ref().map(|log| &*log.topic),
        ];
        let written = written.into_iter().flatten();
        let mut errors = BTreeMap::from_iter(
            written.map(|topic| (Some(topic.to_owned()), PRODUCE_ERRORS.to_vec())),
        );
        errors.insert(None, COMMIT_ERRORS.into());
        let prefix = self.name.clone();
        let edits = self.cluster.edit_replies(errors, move |errors, reply| {
            if ![PRODUCE, OFFSET_COMMIT].contains(&reply.api_key) {
                return;
            }
            let (topic, at) = first_outcome(&reply);
            let is_commit = reply.api_key == OFFSET_COMMIT && topic.starts_with(&prefix);
            let code = &mut reply.body[at..at + 2];
            if code == [0, 0]
                && let Some(errors) = errors.get_mut(&(!is_commit).then_some(topic))
                && (is_commit || reply.api_key == PRODUCE)
                && let Some(error) = errors.pop()
            {
                code.copy_from_slice(&error.code().to_be_bytes());
            }
        });
        self.write_oversize_record().await;
        comes_true(async || edits.state().values().all(Vec::is_empty)).await
    }
}
