//! Converts between the operator's domain types and the messages that instances exchange.

use prost::Message;

use crate::{
    api::{
        peer::{self, record_response::Outcome},
        v1,
    },
    grpc::{events, fields},
    model::{FetchPosition, LoggedRecord, Problem},
    operator::{Details, EndCommand, FleetSession, Pending, RecordAnswer, RecordQuery},
    session::RecordStage,
};

const STAGES: [(RecordStage, v1::RecordState); 6] = [
    (RecordStage::Unsent, v1::RecordState::Unsent),
    (RecordStage::Waiting, v1::RecordState::Waiting),
    (RecordStage::InFlight, v1::RecordState::InFlight),
    (RecordStage::Backoff, v1::RecordState::Backoff),
    (RecordStage::Forwarding, v1::RecordState::Forwarding),
    (RecordStage::Blocked, v1::RecordState::Blocked),
];

fn record(query: &RecordQuery, offset: Option<i64>) -> Option<v1::PartitionOffset> {
    Some(v1::PartitionOffset {
        offset,
        leader_epoch: query.logged.and_then(|logged| logged.position.leader_epoch),
        ..events::offset_with_topic_id(&query.partition.name, 0, query.partition.topic_id)
    })
}

pub fn record_request(query: &RecordQuery) -> peer::RecordRequest {
    peer::RecordRequest {
        group_id: query.group.clone(),
        record: record(query, query.offset),
        gap_start: query.logged.map(|logged| logged.gap_start),
        reason: query.skip_reason.clone().unwrap_or_default(),
    }
}

pub fn record_query(request: peer::RecordRequest, skips: bool) -> Result<RecordQuery, Problem> {
    let asked = request.record.unwrap_or_default();
    let partition = fields::partition("record", &asked.topic, asked.partition)?;
    let logged = |(gap_start, offset)| LoggedRecord {
        position: FetchPosition::at(offset).or_epoch(asked.leader_epoch),
        gap_start,
    };
    Ok(RecordQuery {
        group: request.group_id,
        partition: partition.with_id(asked.topic_id.parse().ok()),
        offset: asked.offset,
        logged: request.gap_start.zip(asked.offset).map(logged),
        skip_reason: skips.then_some(request.reason),
    })
}

pub fn record_response(answer: Option<RecordAnswer>) -> peer::RecordResponse {
    let pending = answer.as_ref().and_then(|answer| answer.as_ref().ok());
    peer::RecordResponse {
        withheld_reason: pending.map_or(String::new(), |it| it.withheld_reason.clone()),
        outcome: answer.map(|answer| match answer {
            Ok(pending) => Outcome::Pending((*pending).into()),
            Err(why) => Outcome::NotPending(why),
        }),
    }
}

pub fn record_answer(query: &RecordQuery, response: peer::RecordResponse) -> Option<RecordAnswer> {
    let shown = match response.outcome? {
        Outcome::Pending(shown) => shown,
        Outcome::NotPending(why) => return Some(Err(why)),
    };
    // A peer of a later release may know more states.
    let stage = STAGES.iter().find(|pair| pair.1 == shown.state());
    Some(Ok(Box::new(Pending {
        query: query.clone(),
        offset: shown.record?.offset?,
        stage: stage.map_or(RecordStage::Waiting, |pair| pair.0),
        attempts: shown.attempts,
        last_nack_reason: shown.last_nack_reason,
        withheld_reason: response.withheld_reason,
        owner: shown.session.map(relayed),
    })))
}

pub fn relayed(session: v1::Session) -> FleetSession {
    let topic = Some(&*session.dead_letter_topic).filter(|topic| !topic.is_empty());
    FleetSession {
        dead_letter_topic: topic.map(Into::into),
        details: Details::Relayed(session.encode_to_vec()),
        id: session.session_id,
    }
}

impl From<v1::EndSessionRequest> for EndCommand {
    fn from(
        v1::EndSessionRequest {
            session_id,
            dry_run,
        }: v1::EndSessionRequest,
    ) -> Self {
        Self {
            session_id,
            dry_run,
        }
    }
}

impl From<FleetSession> for v1::Session {
    fn from(session: FleetSession) -> Self {
        match session.details {
            Details::Local(summary, instance) => events::session(*summary, &instance),
            Details::Relayed(encoded) => Self::decode(&*encoded).unwrap_or_default(),
        }
    }
}

impl From<Pending> for v1::PendingRecord {
    fn from(pending: Pending) -> Self {
        let state = STAGES.iter().find(|pair| pair.0 == pending.stage);
        Self {
            record: record(&pending.query, Some(pending.offset)),
            state: state.map_or(0, |pair| pair.1.into()),
            attempts: pending.attempts,
            last_nack_reason: pending.last_nack_reason,
            session: pending.owner.map(Into::into),
        }
    }
}
