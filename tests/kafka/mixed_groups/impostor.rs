//! A member of a classic group that follows the protocol, but embeds any bytes in it.

use std::time::Duration;

use bytes::{BufMut, Bytes};
use kafka_protocol::{
    ResponseError,
    messages::{
        join_group_request::JoinGroupRequestProtocol,
        sync_group_request::SyncGroupRequestAssignment, *,
    },
    protocol::{Decodable, Encodable, StrBytes},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::watch,
};
use tokio_util::task::AbortOnDropHandle;

use super::{Group, kafkas_name};
use crate::support::{eventually, v1::Assignor};

/// All four requests have this version, in which a first join needs no member id.
const VERSION: i16 = 2;
const PACE: Duration = Duration::from_millis(200);

pub struct Impostor {
    assigned: watch::Receiver<Option<Bytes>>,
    _task: AbortOnDropHandle<()>,
}

impl Impostor {
    /// Returns once it is a member. If it leads, it gives every other member `assignment`.
    pub async fn join(
        group: &Group<'_>,
        assignor: Assignor,
        subscription: Bytes,
        assignment: Bytes,
    ) -> Self {
        let protocol = JoinGroupRequestProtocol::default()
            .with_name(kafkas_name(assignor).into())
            .with_metadata(subscription);
        let join = JoinGroupRequest::default()
            .with_group_id(GroupId(group.id.clone().into()))
            .with_protocol_type("consumer".into())
            .with_session_timeout_ms(45_000)
            .with_rebalance_timeout_ms(60_000)
            .with_protocols(vec![protocol]);
        let socket = TcpStream::connect(&group.kafka.address).await.unwrap();
        let (report, assigned) = watch::channel(None);
        let task = tokio::spawn(take_part(socket, join, assignment, report));
        eventually("the impostor has joined", async || {
            assigned.borrow().is_some()
        })
        .await;
        Self {
            assigned,
            _task: AbortOnDropHandle::new(task),
        }
    }

    /// What the leader last sent it.
    pub fn assigned(&self) -> Bytes {
        self.assigned.borrow().clone().unwrap()
    }
}

async fn take_part(
    mut socket: TcpStream,
    mut join: JoinGroupRequest,
    assignment: Bytes,
    report: watch::Sender<Option<Bytes>>,
) {
    // The first search for a coordinator makes Kafka create the offsets log.
    let search = FindCoordinatorRequest::default().with_key(join.group_id.0.clone());
    let _: FindCoordinatorResponse = ask(&mut socket, ApiKey::FindCoordinator, &search).await;
    loop {
        let joined: JoinGroupResponse = ask(&mut socket, ApiKey::JoinGroup, &join).await;
        if joined.error_code != 0 {
            if joined.error_code == ResponseError::UnknownMemberId.code() {
                join.member_id = StrBytes::default();
            }
            tokio::time::sleep(PACE).await;
            continue;
        }
        join.member_id = joined.member_id;
        let others = joined.members.into_iter().map(|member| member.member_id);
        let assignments = others.filter(|id| *id != join.member_id).map(|id| {
            SyncGroupRequestAssignment::default()
                .with_member_id(id)
                .with_assignment(assignment.clone())
        });
        let sync = SyncGroupRequest::default()
            .with_group_id(join.group_id.clone())
            .with_generation_id(joined.generation_id)
            .with_member_id(join.member_id.clone())
            .with_assignments(assignments.collect());
        let synced: SyncGroupResponse = ask(&mut socket, ApiKey::SyncGroup, &sync).await;
        if synced.error_code != 0 {
            continue;
        }
        report.send_replace(Some(synced.assignment));
        let heartbeat = HeartbeatRequest::default()
            .with_group_id(sync.group_id)
            .with_generation_id(sync.generation_id)
            .with_member_id(sync.member_id);
        while let HeartbeatResponse { error_code: 0, .. } =
            ask(&mut socket, ApiKey::Heartbeat, &heartbeat).await
        {
            tokio::time::sleep(PACE).await;
        }
    }
}

async fn ask<R: Decodable>(socket: &mut TcpStream, api: ApiKey, request: &impl Encodable) -> R {
    let header = RequestHeader::default()
        .with_request_api_key(api as i16)
        .with_request_api_version(VERSION)
        .with_client_id(Some("impostor".into()));
    let mut message = Vec::new();
    header
        .encode(&mut message, api.request_header_version(VERSION))
        .unwrap();
    request.encode(&mut message, VERSION).unwrap();
    let mut frame = Vec::new();
    frame.put_u32(message.len() as u32);
    frame.extend(message);
    socket.write_all(&frame).await.unwrap();

    let mut answer = vec![0; socket.read_u32().await.unwrap() as usize];
    socket.read_exact(&mut answer).await.unwrap();
    let mut answer = Bytes::from(answer);
    ResponseHeader::decode(&mut answer, api.response_header_version(VERSION)).unwrap();
    R::decode(&mut answer, VERSION).unwrap()
}
