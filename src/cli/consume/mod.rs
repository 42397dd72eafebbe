//! `topicwire consume`.

mod filter;
mod json;
mod progress;
mod records;
mod start;
mod subscription;
mod takeover;

use std::{
    collections::BTreeSet,
    io::{self, Write},
    pin::pin,
};

use progress::Progress;
use prost::Message;
use records::Printer;
use subscription::is_in_group;
use takeover::{End, Place, another_instance, without_half_close};
use tokio::{sync::mpsc, task::block_in_place};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;
use tower::ServiceExt;

use super::{
    client::{RECEIVE_BYTES, Reconnect, failure},
    connection::{self, Channel, Server, connect},
    interruption,
    output::{explain, remark, remark_on},
};
use crate::{
    api::v1::{
        self, consumer_service_client::ConsumerServiceClient, open::Membership, position::At,
        subscribe_request::Command, subscribe_response::Event,
    },
    model::packed::{PackedBatch, PackedRecord},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    subscription: subscription::Options,

    #[command(flatten)]
    output: records::Options,
}

pub async fn run(server: &Server, options: Options) -> anyhow::Result<()> {
    let channel = connect(server).await?;
    let open = options.subscription.open(&channel).await?;
    let printer = Printer::new(options.output)?;
    remark_on_commits(&open);
    let stop = CancellationToken::new();
    let first_signal = interruption()?;
    let stopper = stop.clone();
    // The first signal closes the session in good order. A second does not wait for that.
    let signals = AbortOnDropHandle::new(tokio::spawn(async move {
        first_signal.await;
        stopper.cancel();
        interruption()?.await;
        anyhow::bail!("interrupted before the session had closed")
    }));
    let consumer = Consumer {
        progress: Progress::new(open.stop_at_end || open.end.is_some()),
        open,
        stop,
        printer,
        explained: BTreeSet::new(),
        reconnect: Reconnect::new(),
        place: Place::default(),
        output_error: None,
    };
    // On a task of its own, since it blocks while its output is not read.
    let server = server.clone();
    let consuming =
        AbortOnDropHandle::new(tokio::spawn(
            async move { consumer.run(&server, channel).await },
        ));
    tokio::select! {
        outcome = consuming => outcome?,
        outcome = signals => outcome?,
    }
}

struct Consumer {
    open: v1::Open,
    stop: CancellationToken,
    printer: Printer,
    progress: Progress,
    /// Why records could not be decoded. Each reason gets one remark.
    explained: BTreeSet<String>,
    reconnect: Reconnect,
    place: Place,
    output_error: Option<std::io::Error>,
}

impl Consumer {
    async fn run(mut self, server: &Server, mut channel: Channel) -> anyhow::Result<()> {
        let stop = self.stop.clone();
        let mut is_moving = false;
        while let Err(end) = self.session(server, channel.clone(), is_moving).await {
            if self.place.on_end(&end) {
                self.reconnect = Reconnect::promptly();
            }
            is_moving = matches!(end, End::Moved(_));
            let status = match end {
                End::Moved(other) => {
                    channel = other;
                    continue;
                }
                End::Silent | End::Unanswered => {
                    Status::unavailable(format!("{} does not answer", connection::address()))
                }
                End::Failed(status) => status,
            };
            if stop.is_cancelled() || self.has_reached_limit() {
                return Err(failure(status));
            }
            match stop.run_until_cancelled(self.reconnect.wait(status)).await {
                Some(waited) => waited?,
                None => break,
            }
            // A channel keeps the certificate that it was made with, and the file may be newer.
            if let Some(Ok(renewed)) = stop.run_until_cancelled(connect(server)).await {
                channel = renewed;
            }
        }
        if self.open.filter.is_some() && self.output_error.is_none() {
            self.progress
                .without_bar(|| remark(&self.progress.summary()));
        }
        self.output_error.map_or(Ok(()), |error| Err(error.into()))
    }

    fn has_reached_limit(&self) -> bool {
        self.open.limit > 0 && self.progress.written >= self.open.limit
    }

    /// A group goes on from its commits. Without one, we say where we left off.
    fn next_open(&self) -> v1::Open {
        let mut open = self.open.clone();
        open.limit = open.limit.saturating_sub(self.progress.written);
        open.takeover = open.takeover.map(|_| self.place.takeover());
        if let Some(positions) = self.progress.positions().filter(|_| !is_in_group(&open)) {
            open.start_offsets = positions;
            open.last = 0;
            // What is not listed was created while we were disconnected.
            let at = Some(At::Earliest(true));
            open.start = Some(v1::Position { at });
        }
        open
    }

    async fn session(
        &mut self,
        server: &Server,
        channel: Channel,
        is_moving: bool,
    ) -> Result<(), End> {
        let (commands, requests) = mpsc::channel(16);
        let send = async |command| {
            let request = v1::SubscribeRequest {
                command: Some(command),
                command_id: String::new(),
            };
            // If the stream has ended, reading it says why.
            commands.send(request).await.ok();
        };
        send(Command::Open(self.next_open())).await;
        let mut client = ConsumerServiceClient::new(channel.map_request(without_half_close))
            .max_decoding_message_size(RECEIVE_BYTES as usize);
        let mut events = tokio::select! {
            response = client.subscribe(ReceiverStream::new(requests)) => response?.into_inner(),
            () = self.place.no_headers() => return Err(End::Unanswered),
        };
        let stop = self.stop.clone();
        let mut other = pin!(another_instance(server));
        let mut is_open = false;
        let mut is_closing = false;
        let mut must_move = false;
        loop {
            // A session that is about to end by itself has nothing to hand over.
            let may_leave = !is_closing && !self.has_reached_limit();
            let response = tokio::select! {
                response = events.message() => response?,
                () = self.place.silence(), if may_leave => return Err(End::Silent),
                other = &mut other, if may_leave && must_move => return Err(End::Moved(other)),
                // After a move, only this session can commit what the last one has written out.
                () = stop.cancelled(), if !is_closing && (is_open || !is_moving) => {
                    // A session that is still opening has nothing to commit, and reads no Close.
                    if !is_open {
                        return Ok(());
                    }
                    is_closing = true;
                    send(Command::Close(v1::Close {})).await;
                    continue;
                }
            };
            is_open = true;
            let event = response.map(|response| response.event);
            if let Some(Some(event)) = &event {
                self.place.on_event(event);
            }
            match event {
                None => return Ok(()),
                Some(Some(Event::Opened(opened)))
                    if !opened.features.iter().any(|it| it == "packed") =>
                {
                    let fault = "the server is older than this command; upgrade the server first";
                    return Err(Status::failed_precondition(fault).into());
                }
                Some(Some(Event::Move(_))) => must_move = true,
                Some(Some(Event::Batch(batch))) => {
                    let PackedBatch { ids, records } = PackedBatch::read(&batch.packed)
                        .ok_or_else(|| Status::data_loss("a batch was damaged on its way here"))?;
                    if self.output_error.is_none() {
                        self.output_error = self.write(&batch, &records).err();
                    }
                    if self.output_error.is_none() {
                        send(Command::Ack(self.place.ack(ids))).await;
                        continue;
                    }
                    if !std::mem::replace(&mut is_closing, true) {
                        stop.cancel();
                        send(Command::Close(v1::Close {})).await;
                    }
                    // After a broken stream, the group would suspect them of killing its workers.
                    send(Command::Release(v1::Release { ids: ids.collect() })).await;
                }
                Some(Some(event)) => self.note(event),
                Some(None) => {}
            }
        }
    }

    fn write(&mut self, batch: &v1::Batch, records: &[PackedRecord]) -> io::Result<()> {
        let bytes = self.printer.render(batch, records)?;
        if !bytes.is_empty() {
            let write = || {
                io::stdout()
                    .write_all(&bytes)
                    .and_then(|()| io::stdout().flush())
            };
            block_in_place(|| self.progress.without_bar(write))?;
        }
        self.progress.on_written(batch, records);
        for record in records.iter().filter(|record| !record.details.is_empty()) {
            let details = v1::ConsumedRecord::decode(record.details)?;
            let decodings = [
                ("key", &details.key_decoding),
                ("value", &details.value_decoding),
            ];
            for (part, decoding) in decodings {
                let problem = decoding
                    .as_ref()
                    .and_then(|decoding| decoding.problem.as_ref());
                if let Some(problem) =
                    problem.filter(|problem| self.explained.insert(problem.reason.clone()))
                {
                    let at = format!("{}:{}@{}", batch.topic, batch.partition(), record.offset);
                    let text = format!(
                        "the {part} of {at}, and others like it, come as they are: {}",
                        explain(problem)
                    );
                    self.progress.without_bar(|| remark(&text));
                }
            }
        }
        Ok(())
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::Assigned(assigned) => {
                self.reconnect = Reconnect::promptly();
                self.progress.on_assigned(assigned);
            }
            Event::Progress(progress) => self.progress.on_progress(progress),
            Event::TopicsMatched(matched) => {
                self.progress.on_removed(&matched.removed);
                self.progress.without_bar(|| remark_on_topics(&matched));
            }
            Event::Notice(v1::Notice { problem, .. }) | Event::Reply(v1::Reply { problem, .. }) => {
                self.progress.without_bar(|| remark_on(problem.as_slice()))
            }
            _ => {}
        }
    }
}

fn remark_on_commits(open: &v1::Open) {
    match &open.membership {
        Some(Membership::Group(group)) => remark(&format!(
            "this commits each record that it writes out, so the workers of group {:?} will not \
             get it; --peek commits nothing",
            group.id
        )),
        Some(Membership::Queue(queue)) => remark(&format!(
            "this acks each record that it writes out, so the workers of queue {:?} will not get it",
            queue.id
        )),
        _ => {}
    }
}

fn remark_on_topics(matched: &v1::TopicsMatched) {
    if !matched.removed.is_empty() {
        remark(&format!("no longer reading {}", matched.removed.join(", ")));
    }
    if !matched.added.is_empty() {
        remark(&format!("reading {}", matched.added.join(", ")));
    }
}
