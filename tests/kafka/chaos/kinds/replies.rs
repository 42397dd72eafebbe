//! Changes the error codes of Kafka's replies to writes, as they pass a relay.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use bytes::Buf;
use kafka_protocol::ResponseError;

use crate::support::{END_TXN, KafkaReply, Proxy, comes_true};

pub const PRODUCE: i16 = 0;
pub const TXN_OFFSET_COMMIT: i16 = 28;

/// One partition's part of a reply, or the whole reply to EndTxn.
#[derive(Clone, Copy)]
pub struct Verdict {
    pub partition: i32,
    pub error: Option<ResponseError>,
    pub throttle_ms: i32,
}

/// How often a rule has applied.
#[derive(Clone, Default)]
pub struct Hits(Arc<AtomicUsize>);

impl Hits {
    pub fn count(&self) -> usize {
        self.0.load(Relaxed)
    }

    pub async fn come(&self) -> bool {
        comes_true(async || self.count() > 0).await
    }

    /// Counts the verdicts for which `is_hit` holds, and changes none.
    pub fn watch(&self, relay: &Proxy, api_key: i16, is_hit: fn(Verdict) -> bool) {
        let hits = self.clone();
        edit(relay, api_key, move |verdict| {
            hits.0.fetch_add(is_hit(verdict).into(), Relaxed);
            None
        });
    }

    /// Lets `choose` put an error in place of each success. The write is stored all the same.
    pub fn spoil(
        &self,
        relay: &Proxy,
        api_key: i16,
        mut choose: impl FnMut(Verdict) -> Option<ResponseError> + Send + 'static,
    ) {
        let hits = self.clone();
        edit(relay, api_key, move |verdict| {
            let error = verdict.error.is_none().then(|| choose(verdict))??;
            hits.0.fetch_add(1, Relaxed);
            Some(error)
        });
    }
}

pub fn leave_alone(relay: &Proxy) {
    relay.edit_replies(|_| {});
}

fn edit(
    relay: &Proxy,
    api_key: i16,
    mut choose: impl FnMut(Verdict) -> Option<ResponseError> + Send + 'static,
) {
    relay.edit_replies(move |reply| {
        if reply.api_key != api_key {
            return;
        }
        let (codes, throttle_ms) = find_codes(&reply);
        for (partition, at) in codes {
            let verdict = Verdict {
                partition,
                error: ResponseError::try_from_code((&reply.body[at..]).get_i16()),
                throttle_ms,
            };
            if let Some(error) = choose(verdict) {
                reply.body[at..at + 2].copy_from_slice(&error.code().to_be_bytes());
            }
        }
    });
}

/// Each partition with the place of its error code, and the throttle. For flexible versions.
fn find_codes(reply: &KafkaReply) -> (Vec<(i32, usize)>, i32) {
    let rest = &mut &reply.body[..];
    skip_tags(rest);
    let is_produce = reply.api_key == PRODUCE;
    let leading_throttle = (!is_produce).then(|| rest.get_i32());
    let mut codes = Vec::new();
    if reply.api_key == END_TXN {
        codes.push((0, reply.body.len() - rest.len()));
    } else {
        for _ in 1..varint(rest) {
            if is_produce && reply.version >= 13 {
                rest.advance(size_of::<u128>());
            } else {
                skip_text(rest);
            }
            for _ in 1..varint(rest) {
                codes.push((rest.get_i32(), reply.body.len() - rest.len()));
                rest.advance(size_of::<i16>());
                if is_produce {
                    skip_offsets_and_messages(rest);
                }
                skip_tags(rest);
            }
            skip_tags(rest);
        }
    }
    (codes, leading_throttle.unwrap_or_else(|| rest.get_i32()))
}

fn skip_offsets_and_messages(rest: &mut &[u8]) {
    rest.advance(3 * size_of::<i64>());
    for _ in 1..varint(rest) {
        rest.advance(size_of::<i32>());
        skip_text(rest);
        skip_tags(rest);
    }
    skip_text(rest);
}

fn varint(rest: &mut &[u8]) -> usize {
    prost::decode_length_delimiter(rest).unwrap()
}

fn skip_text(rest: &mut &[u8]) {
    let size = varint(rest).saturating_sub(1);
    rest.advance(size);
}

fn skip_tags(rest: &mut &[u8]) {
    for _ in 0..varint(rest) {
        let (_tag, size) = (varint(rest), varint(rest));
        rest.advance(size);
    }
}
