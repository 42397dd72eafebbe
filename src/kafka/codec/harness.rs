//! Runs the decoders on arbitrary bytes, for the property tests and for `fuzz/`.

use bytes::Bytes;
use kafka_protocol::messages::*;

use super::*;
use crate::model::{FetchPosition, Record};

/// Enough of a batch that decompresses without end.
const MAX_DECODED_BYTES: usize = 8 << 20;

/// Decodes `step` bytes of records at a time. Panics if offsets or the position go astray.
pub fn records(
    batches: &[u8],
    start: i64,
    step: usize,
    checks_crcs: bool,
) -> (Vec<Record>, Result<(), Malformed>) {
    let options = DecodeOptions {
        checks_crcs,
        max_record_bytes: 1 << 20,
    };
    let aborted = vec![AbortedTransaction {
        producer_id: 7,
        first_offset: 3,
    }];
    let batches = Bytes::copy_from_slice(batches);
    let mut decoder = RecordDecoder::new(batches, FetchPosition::at(start), aborted, options);
    let mut records = Vec::new();
    let mut outcome = Ok(());
    let mut decoded = 0;
    while outcome.is_ok() && !decoder.is_finished() && decoded < MAX_DECODED_BYTES {
        let mut next = decoder.position().offset;
        let known = records.len();
        let mut budget = step;
        outcome = decoder.decode(&mut budget, &mut records);
        for record in &records[known..] {
            assert!(record.position.offset >= next);
            next = record.position.offset + 1;
            decoded += record.size();
        }
        assert!(decoder.position().offset >= next);
    }
    (records, outcome)
}

/// The first two bytes choose an API and a version. Returns whether the rest is such a response.
pub fn response(bytes: &[u8]) -> bool {
    fn read<A: Api>(choice: u8, frame: &Bytes) -> bool {
        let version = A::VERSIONS.cycle().nth(choice.into()).unwrap_or_default();
        response_body::<A>(frame, version)
            .and_then(|body| A::read(body, version))
            .is_ok()
    }
    let readers = [
        read::<FetchRequest>,
        read::<ApiVersionsRequest>,
        read::<SaslHandshakeRequest>,
        read::<SaslAuthenticateRequest>,
        read::<MetadataRequest>,
        read::<ListOffsetsRequest>,
        read::<OffsetForLeaderEpochRequest>,
        read::<FindCoordinatorRequest>,
        read::<OffsetFetchRequest>,
        read::<OffsetCommitRequest>,
        read::<OffsetDeleteRequest>,
        read::<ListGroupsRequest>,
        read::<DeleteGroupsRequest>,
        read::<DescribeGroupsRequest>,
        read::<ConsumerGroupDescribeRequest>,
        read::<ShareGroupDescribeRequest>,
        read::<DescribeStreamsGroups>,
        read::<DescribeShareOffsets>,
        read::<DescribeConfigsRequest>,
        read::<CreateTopicsRequest>,
        read::<DescribeClusterRequest>,
        read::<JoinGroupRequest>,
        read::<SyncGroupRequest>,
        read::<HeartbeatRequest>,
        read::<LeaveGroupRequest>,
        read::<ConsumerGroupHeartbeatRequest>,
        read::<ShareGroupHeartbeatRequest>,
        read::<ShareFetch>,
        read::<InitProducerIdRequest>,
        read::<AddPartitionsToTxnRequest>,
        read::<AddOffsetsToTxnRequest>,
        read::<TxnOffsetCommitRequest>,
        read::<EndTxnRequest>,
        read::<ProduceRequest>,
        |_, bytes: &Bytes| consumer_assignment(bytes, &mut SizeLimit::default()).is_some(),
        |_, bytes: &Bytes| decode_assignment(bytes).is_some(),
        |_, bytes: &Bytes| MemberSubscription::decode(bytes).is_some(),
    ];
    let [api, version, frame @ ..] = bytes else {
        return false;
    };
    readers[usize::from(*api) % readers.len()](*version, &Bytes::copy_from_slice(frame))
}
