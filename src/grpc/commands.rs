//! Checks the commands that follow Open on a Subscribe stream.

use super::{fields, open::source};
use crate::{
    api::v1::{self, subscribe_request::Command as Sent},
    model::{Problem, Reason, limits},
    session::{Command, Nack, Request, Scope, Seek},
};

pub fn request(message: v1::SubscribeRequest) -> Request {
    if let Err(problem) = fields::id("command_id", &message.command_id) {
        return Request {
            command_id: String::new(),
            command: Err(problem),
        };
    }
    let command = match message.command {
        Some(Sent::Ack(v1::Ack { ids, through })) => Ok(Command::Ack { ids, through }),
        Some(Sent::Commit(_)) => Ok(Command::Commit),
        Some(Sent::Close(_)) => Ok(Command::Close),
        Some(Sent::Resubscribe(it)) => {
            source("resubscribe", it.topics.as_ref(), &it.partitions).map(Command::Resubscribe)
        }
        Some(Sent::Open(_)) => Err(Reason::AlreadyOpen
            .because("this session is open already; Resubscribe changes its topics")),
        Some(Sent::Nack(it)) => nack(it).map(Command::Nack),
        Some(Sent::Seek(it)) => seek(&it).map(Command::Seek),
        Some(Sent::Pause(it)) => scope("pause", &it.partitions, it.all).map(Command::Pause),
        Some(Sent::Resume(it)) => scope("resume", &it.partitions, it.all).map(Command::Resume),
        None => Err(Problem::invalid("command", "none is set")),
    };
    Request {
        command_id: message.command_id,
        command,
    }
}

fn nack(nack: v1::Nack) -> Result<Nack, Problem> {
    let field = "nack.delay";
    let delay = |it| fields::at_most(field, fields::duration(field, it)?, limits::NACK_DELAY);
    Ok(Nack {
        delay: nack.delay.map(delay).transpose()?,
        reason: nack.reason[..nack.reason.floor_char_boundary(limits::NACK_REASON_BYTES)].into(),
        dead_letter: nack.dead_letter,
        ids: nack.ids,
    })
}

fn seek(seek: &v1::Seek) -> Result<Seek, Problem> {
    match (seek.position, &seek.offsets[..]) {
        (Some(position), []) => Ok(Seek::Position(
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
