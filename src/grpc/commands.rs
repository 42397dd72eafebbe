//! Reads the commands of a Subscribe stream, and checks those that follow Open.
//!
//! Invariant: commands that are decoded and not yet handled are bounded in bytes.

use std::{error::Error, sync::Arc};

use prost::Message as _;
use tokio::sync::{Semaphore, mpsc};
use tonic::{Code, Status};

use super::{
    fields,
    inbound::{Inbound, Message},
    new_record,
    open::source,
    schema::Schema,
};
use crate::{
    api::v1::{self, subscribe_request::Command as Sent},
    memory::Reservation,
    model::{Output, Problem, Reason, limits, topic_name},
    session::{Blame, Command, Confirm, Nack, Request, Scope, Seek},
};

pub struct CommandStream {
    pub inbound: Inbound,
    pub schema: &'static Schema,
}

/// What is read of a command whose lists are too long to decode.
#[derive(prost::Message)]
struct Outline {
    #[prost(message, optional, tag = "2")]
    ack: Option<AckOutline>,
    #[prost(message, optional, tag = "13")]
    acks: Option<AcksOutline>,
    #[prost(string, tag = "15")]
    command_id: String,
}

#[derive(prost::Message)]
struct AcksOutline {
    #[prost(message, repeated, tag = "1")]
    acks: Vec<AckOutline>,
}

#[derive(prost::Message)]
struct AckOutline {
    #[prost(uint64, repeated, tag = "1")]
    ids: Vec<u64>,
}

/// A command as it was sent.
pub struct Received {
    pub command_id: String,
    pub command: Result<Option<Sent>, Problem>,
    /// The ids of an Ack that is refused for its outputs. Their attempt fails, or nothing would
    /// ever answer them.
    refused_ids: Vec<u64>,
    memory: Reservation,
}

impl CommandStream {
    /// `None` is a half-close.
    pub async fn next(&mut self) -> Result<Option<Received>, Status> {
        let Some(Message { bytes, mut memory }) = self.inbound.next().await? else {
            return Ok(None);
        };
        let malformed = |error: prost::DecodeError| Status::internal(error.to_string());
        let mut refused_ids = Vec::new();
        let (command_id, command) = match self.schema.decoded_bytes(&bytes) {
            Ok(decoded_bytes) => {
                memory.grow(decoded_bytes).await?;
                let request = v1::SubscribeRequest::decode(bytes).map_err(malformed)?;
                (request.command_id, Ok(request.command))
            }
            Err(problem) => {
                memory
                    .grow(Schema::of_ack_ids().decoded_bytes(&bytes)?)
                    .await?;
                let outline = Outline::decode(bytes).map_err(malformed)?;
                let several = outline.acks.into_iter().flat_map(|it| it.acks);
                refused_ids.extend(several.chain(outline.ack).flat_map(|ack| ack.ids));
                (outline.command_id, Err(problem))
            }
        };
        Ok(Some(Received {
            command_id,
            command,
            refused_ids,
            memory: memory.reservation,
        }))
    }

    /// Passes every command to the session. Ends with the request stream or with the session.
    pub async fn forward(mut self, session: mpsc::Sender<Request>) {
        let queue = Arc::new(Semaphore::new(limits::QUEUED_COMMAND_BYTES));
        let pass_on = async {
            let last = loop {
                let received = match self.next().await {
                    Ok(Some(received)) => received,
                    Ok(None) => break Command::HalfClose,
                    // A cancel, or a broken connection. The session sees that from its outbox.
                    Err(status) if status.source().is_some() => return None,
                    Err(status) => break Command::Malformed(broken(&status)),
                };
                let weight = received.memory.bytes().min(limits::QUEUED_COMMAND_BYTES) as u32;
                let enqueue = async {
                    let place = queue.clone().acquire_many_owned(weight).await.ok()?;
                    let (command_id, command) = match received.command {
                        Ok(Some(Sent::Acks(mut several))) if received.command_id.is_empty() => {
                            // The last one holds the memory of them all.
                            let last = several.acks.pop().unwrap_or_default();
                            for one in several.acks {
                                session.send(unnamed(ack(one))).await.ok()?;
                            }
                            (received.command_id, ack(last))
                        }
                        sent => check(received.command_id, sent, received.refused_ids),
                    };
                    let held = Some((place, received.memory));
                    let request = Request {
                        command_id,
                        command,
                        held,
                    };
                    session.send(request).await.ok()
                };
                tokio::select! {
                    biased;
                    sent = enqueue => sent?,
                    never = self.inbound.read_ahead() => never,
                }
            };
            session.send(unnamed(Ok(last))).await.ok()
        };
        tokio::select! {
            _ = pass_on => {}
            () = session.closed() => {}
        }
    }
}

fn unnamed(command: Result<Command, Problem>) -> Request {
    Request {
        command_id: String::new(),
        command,
        held: None,
    }
}

/// Why a session ends whose request stream cannot be read any further.
fn broken(status: &Status) -> Problem {
    let reason = match status.code() {
        Code::ResourceExhausted => Reason::MemoryBudgetFull,
        _ => Reason::InvalidArgument,
    };
    reason.because(format!("the request stream broke: {}", status.message()))
}

fn check(
    command_id: String,
    sent: Result<Option<Sent>, Problem>,
    refused_ids: Vec<u64>,
) -> (String, Result<Command, Problem>) {
    match (fields::id("command_id", &command_id), sent) {
        (Err(problem), _) => (String::new(), Err(problem)),
        (_, Err(problem)) if !refused_ids.is_empty() => (
            command_id,
            Ok(Command::AckWithOutputs(refused_ids, Err(problem))),
        ),
        (_, sent) => (command_id, sent.and_then(command)),
    }
}

fn command(sent: Option<Sent>) -> Result<Command, Problem> {
    match sent {
        Some(Sent::Ack(sent_ack)) => ack(sent_ack),
        Some(Sent::Acks(_)) => Err(Problem::invalid(
            "command_id",
            "it is refused with `acks`; an Ack that is sent alone can have a Reply",
        )),
        Some(Sent::Extend(v1::Extend { ids })) => Ok(Command::Extend(ids)),
        Some(Sent::Release(v1::Release { ids })) => Ok(Command::Release(ids)),
        Some(Sent::CatchUp(v1::CatchUp { until_settled })) => {
            Ok(Command::CatchUp { until_settled })
        }
        Some(Sent::Confirm(confirm)) => Ok(Command::Confirm(Confirm {
            id: confirm.confirm_id,
            offsets: fields::offsets("confirm.offsets", &confirm.offsets)?,
            has_failed: confirm.failed,
        })),
        Some(Sent::Commit(_)) => Ok(Command::Commit),
        Some(Sent::Close(_)) => Ok(Command::Close),
        Some(Sent::Resubscribe(resubscribe)) => source(
            "resubscribe",
            resubscribe.topics.as_ref(),
            &resubscribe.partitions,
        )
        .map(|source| Command::Resubscribe(source.into())),
        Some(Sent::Open(_)) => Err(Reason::AlreadyOpen
            .because("this session is open already; Resubscribe changes its topics")),
        Some(Sent::Nack(sent_nack)) => nack(sent_nack).map(Command::Nack),
        Some(Sent::Seek(sent_seek)) => Ok(Command::Seek {
            seek: seek(&sent_seek)?,
            resume: sent_seek.resume,
        }),
        Some(Sent::Pause(pause)) => {
            scope("pause", &pause.partitions, pause.all).map(Command::Pause)
        }
        Some(Sent::Resume(resume)) => {
            scope("resume", &resume.partitions, resume.all).map(Command::Resume)
        }
        None => Err(Problem::invalid("command", "none is set")),
    }
}

fn ack(
    v1::Ack {
        ids,
        through,
        produce,
    }: v1::Ack,
) -> Result<Command, Problem> {
    if produce.iter().all(|request| request.records.is_empty()) {
        return Ok(Command::Ack { ids, through });
    }
    let fault = "it needs `ids`, and is refused with `through`";
    fields::ensure(through == 0 && !ids.is_empty(), "ack.produce", fault)?;
    Ok(Command::AckWithOutputs(ids, outputs(produce)))
}

fn outputs(requests: Vec<v1::ProduceRequest>) -> Result<Vec<Output>, Problem> {
    let mut outputs = Vec::new();
    for request in requests {
        let topic = topic_name("ack.produce.topic", &request.topic)?;
        outputs.extend(new_record::outputs(
            &topic,
            request.records,
            request.encode,
        )?);
    }
    Ok(outputs)
}

fn nack(nack: v1::Nack) -> Result<Nack, Problem> {
    let delay = |delay| fields::duration_up_to("nack.delay", delay, limits::NACK_DELAY);
    let blame = match nack.culprit_id {
        0 if nack.as_batch => Blame::Batch,
        0 => Blame::Each,
        id if nack.ids.contains(&id) => Blame::Culprit(id),
        _ => {
            return Err(Problem::invalid(
                "nack.culprit_id",
                "it must be one of `ids`",
            ));
        }
    };
    Ok(Nack {
        blame,
        delay: nack.delay.map(delay).transpose()?,
        reason: nack.reason[..nack.reason.floor_char_boundary(limits::NACK_REASON_BYTES)].into(),
        dead_letter: nack.dead_letter,
        ids: nack.ids,
    })
}

fn seek(seek: &v1::Seek) -> Result<Seek, Problem> {
    match (seek.position, &seek.offsets[..]) {
        (Some(position), []) => Ok(Seek::OffsetSpec(
            fields::position("seek.position", position)?,
            scope("seek", &seek.partitions, seek.all)?,
        )),
        (None, []) | (Some(_), _) => Err(Problem::invalid(
            "seek",
            "set exactly one of `offsets` and `position`",
        )),
        (None, _) if seek.all || !seek.partitions.is_empty() => {
            let fault =
                "`offsets` name their own partitions; `partitions` and `all` go with `position`";
            Err(Problem::invalid("seek", fault))
        }
        (None, offsets) => fields::offsets("seek.offsets", offsets).map(Seek::Offsets),
    }
}

fn scope(command: &str, partitions: &[v1::TopicPartition], all: bool) -> Result<Scope, Problem> {
    let field = format!("{command}.partitions");
    match (all, partitions) {
        (true, []) => Ok(Scope::All),
        (false, [_, ..]) => fields::partitions(&field, partitions).map(Scope::Listed),
        _ => Err(Problem::invalid(
            &field,
            "set exactly one of `partitions` and `all`",
        )),
    }
}
