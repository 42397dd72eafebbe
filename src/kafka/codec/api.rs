//! The requests that topicwire sends, each with the versions that it speaks.

use std::ops::RangeInclusive;

use bytes::{Bytes, BytesMut};
use kafka_protocol::{
    messages::*,
    protocol::{Decodable, Encodable, HeaderVersion},
};

use super::{Malformed, Wire, bounded::Bounded};

pub trait Api: Send + Sync {
    const KEY: i16;
    const NAME: &'static str;
    const VERSIONS: RangeInclusive<i16>;
    type Response: Send;

    fn is_flexible(version: i16) -> bool;
    fn write(&self, buffer: &mut BytesMut, version: i16) -> anyhow::Result<()>;
    fn read(body: Bytes, version: i16) -> Result<Decoded<Self::Response>, Malformed>;
}

pub struct Decoded<T> {
    pub response: T,
    /// The broker reads nothing more from the connection for this long.
    pub throttle_ms: i32,
}

/// What follows a response's correlation id and its header's tagged fields.
pub fn response_body<A: Api>(frame: &Bytes, version: i16) -> Result<Bytes, Malformed> {
    // A client must be able to read this one before it knows the broker's versions.
    let has_tags = A::is_flexible(version) && A::KEY != ApiVersionsRequest::KEY;
    let mut header = Wire::flexible(frame, has_tags);
    header.tags().ok_or("its header is cut off")?;
    Ok(frame.slice_ref(header.rest()))
}

macro_rules! apis {
    ($($key:ident: $request:ident => $response:ident, $versions:expr $(, $throttle:ident)?;)*) => {$(
        impl Api for $request {
            const KEY: i16 = ApiKey::$key as i16;
            const NAME: &'static str = stringify!($key);
            const VERSIONS: RangeInclusive<i16> = $versions;
            type Response = $response;

            fn is_flexible(version: i16) -> bool {
                Self::header_version(version) >= 2
            }

            fn write(&self, buffer: &mut BytesMut, version: i16) -> anyhow::Result<()> {
                self.encode(buffer, version)
            }

            fn read(
                body: Bytes,
                version: i16,
            ) -> Result<Decoded<$response>, Malformed> {
                let mut body = Bounded::new(body, Self::is_flexible(version));
                let response = $response::decode(&mut body, version);
                let response = response.map_err(|error| error.to_string().trim().into());
                response.map(|response| Decoded {
                    throttle_ms: 0 $(.max(response.$throttle))?,
                    response,
                })
            }
        }
    )*};
}

apis! {
    ApiVersions: ApiVersionsRequest => ApiVersionsResponse, 0..=3;
    SaslHandshake: SaslHandshakeRequest => SaslHandshakeResponse, 1..=1;
    SaslAuthenticate: SaslAuthenticateRequest => SaslAuthenticateResponse, 0..=2;
    Metadata: MetadataRequest => MetadataResponse, 4..=12, throttle_time_ms;
    ListOffsets: ListOffsetsRequest => ListOffsetsResponse, 2..=8, throttle_time_ms;
    OffsetForLeaderEpoch: OffsetForLeaderEpochRequest => OffsetForLeaderEpochResponse, 2..=4, throttle_time_ms;
    FindCoordinator: FindCoordinatorRequest => FindCoordinatorResponse, 1..=4, throttle_time_ms;
    OffsetFetch: OffsetFetchRequest => OffsetFetchResponse, 3..=8, throttle_time_ms;
    OffsetCommit: OffsetCommitRequest => OffsetCommitResponse, 3..=9, throttle_time_ms;
    OffsetDelete: OffsetDeleteRequest => OffsetDeleteResponse, 0..=0, throttle_time_ms;
    ListGroups: ListGroupsRequest => ListGroupsResponse, 1..=5, throttle_time_ms;
    DeleteGroups: DeleteGroupsRequest => DeleteGroupsResponse, 0..=2, throttle_time_ms;
    // Version 6 does not give the rights on a group that does not exist.
    DescribeGroups: DescribeGroupsRequest => DescribeGroupsResponse, 1..=5, throttle_time_ms;
    ConsumerGroupDescribe: ConsumerGroupDescribeRequest => ConsumerGroupDescribeResponse, 0..=1, throttle_time_ms;
    ShareGroupDescribe: ShareGroupDescribeRequest => ShareGroupDescribeResponse, 1..=1, throttle_time_ms;
    DescribeConfigs: DescribeConfigsRequest => DescribeConfigsResponse, 1..=4, throttle_time_ms;
    IncrementalAlterConfigs: IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse, 1..=1, throttle_time_ms;
    // Version 4 is the first that can leave the partitions and replicas to the broker.
    CreateTopics: CreateTopicsRequest => CreateTopicsResponse, 4..=7, throttle_time_ms;
    DescribeProducers: DescribeProducersRequest => DescribeProducersResponse, 0..=0, throttle_time_ms;
    ListTransactions: ListTransactionsRequest => ListTransactionsResponse, 0..=0, throttle_time_ms;
    DescribeTransactions: DescribeTransactionsRequest => DescribeTransactionsResponse, 0..=0, throttle_time_ms;
    // Later versions of these six belong to the transaction protocol of KIP-890.
    InitProducerId: InitProducerIdRequest => InitProducerIdResponse, 0..=4, throttle_time_ms;
    AddPartitionsToTxn: AddPartitionsToTxnRequest => AddPartitionsToTxnResponse, 0..=3, throttle_time_ms;
    Produce: ProduceRequest => ProduceResponse, 3..=9, throttle_time_ms;
    AddOffsetsToTxn: AddOffsetsToTxnRequest => AddOffsetsToTxnResponse, 0..=3, throttle_time_ms;
    TxnOffsetCommit: TxnOffsetCommitRequest => TxnOffsetCommitResponse, 3..=3, throttle_time_ms;
    EndTxn: EndTxnRequest => EndTxnResponse, 0..=3, throttle_time_ms;
    JoinGroup: JoinGroupRequest => JoinGroupResponse, 2..=9, throttle_time_ms;
    SyncGroup: SyncGroupRequest => SyncGroupResponse, 1..=5, throttle_time_ms;
    Heartbeat: HeartbeatRequest => HeartbeatResponse, 1..=4, throttle_time_ms;
    LeaveGroup: LeaveGroupRequest => LeaveGroupResponse, 1..=5, throttle_time_ms;
    ConsumerGroupHeartbeat: ConsumerGroupHeartbeatRequest => ConsumerGroupHeartbeatResponse, 1..=1, throttle_time_ms;
    ShareGroupHeartbeat: ShareGroupHeartbeatRequest => ShareGroupHeartbeatResponse, 1..=1, throttle_time_ms;
    AlterShareGroupOffsets: AlterShareGroupOffsetsRequest => AlterShareGroupOffsetsResponse, 0..=0, throttle_time_ms;
    DescribeCluster: DescribeClusterRequest => DescribeClusterResponse, 0..=1, throttle_time_ms;
}
