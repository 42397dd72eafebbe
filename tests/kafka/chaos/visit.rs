//! One session of a client, written into the journal as it goes.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::MissedTickBehavior,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};
use tonic_types::StatusExt;

use super::{
    client::{Desk, Exit, Mood},
    journal::{Content, Delivery, Ending, Kind, Log, Notice, Role, SharedJournal, Spell, now},
};
use crate::support::{
    Command, Event, millis, pause, request, resume,
    v1::{
        self,
        consumed_record::{Key, Value},
        consumer_service_client::ConsumerServiceClient,
    },
};

const PAUSE: &str = "pause";
const RESUME: &str = "resume";

/// A record that waits for its answer.
struct Job {
    id: u64,
    kind: Kind,
    retries: u32,
    spell: usize,
    delivery: usize,
}

pub struct Visit<'a> {
    role: Role,
    desk: &'a Mutex<Desk>,
    journal: &'a SharedJournal,
    random: fastrand::Rng,
    requests: Option<mpsc::Sender<v1::SubscribeRequest>>,
    /// Their places in the journal.
    spells: BTreeMap<(String, Option<i32>), usize>,
    jobs: Vec<Job>,
    /// Ids that are answered already.
    stale: Vec<u64>,
    asked_pause: bool,
    is_closing: bool,
}

impl<'a> Visit<'a> {
    pub fn new(
        role: Role,
        desk: &'a Mutex<Desk>,
        journal: &'a SharedJournal,
        random: fastrand::Rng,
    ) -> Self {
        Self {
            role,
            desk,
            journal,
            random,
            requests: None,
            spells: BTreeMap::new(),
            jobs: Vec::new(),
            stale: Vec::new(),
            asked_pause: false,
            is_closing: false,
        }
    }

    pub async fn run(mut self, channel: Channel, open: v1::Open) {
        let ending = self.converse(channel, open).await.unwrap_or_else(|status| {
            let reason = status.get_details_error_info().map(|it| it.reason);
            if reason.as_deref() == Some("INTERNAL") {
                self.journal.lock().crashes.push(status.to_string());
            }
            Ending::Broken
        });
        for &spell in self.spells.values() {
            self.journal.lock().spells[spell].end = (ending, now());
        }
        let mut desk = self.desk.lock().unwrap();
        (desk.is_ready, desk.is_paused, desk.owns) = (false, false, 0);
    }

    /// Says how the partitions that it still has were lost.
    async fn converse(&mut self, channel: Channel, open: v1::Open) -> Result<Ending, Status> {
        let (requests, outbound) = mpsc::channel(100_000);
        self.requests = Some(requests);
        self.send(Command::Open(open), "");
        let mut client = ConsumerServiceClient::new(channel);
        let call = client.subscribe(ReceiverStream::new(outbound));
        let mut stream = call.await?.into_inner();
        let mut ticks = tokio::time::interval(Duration::from_millis(10));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let reads = self.desk.lock().unwrap().mood != Mood::Deaf;
            let ending = tokio::select! {
                response = stream.message(), if reads => match response? {
                    Some(response) => self.hear(response.event.unwrap()),
                    None => Some(Ending::Broken),
                },
                _ = ticks.tick() => self.work(),
            };
            if let Some(ending) = ending {
                return Ok(ending);
            }
        }
    }

    fn send(&self, command: Command, id: &str) {
        if let Some(requests) = &self.requests {
            let sent = requests.try_send(request(command, id));
            assert!(!matches!(sent, Err(TrySendError::Full(_))));
        }
    }

    fn hear(&mut self, event: Event) -> Option<Ending> {
        let (mut desk, mut journal) = (self.desk.lock().unwrap(), self.journal.lock());
        match event {
            Event::Assigned(assigned) => {
                desk.is_ready = !self.is_closing;
                for it in assigned.partitions {
                    let log = Log {
                        topic: it.topic.as_str().into(),
                        topic_id: it.topic_id.as_str().into(),
                        partition: it.partition(),
                    };
                    let (start, place) = (it.offset(), journal.spells.len());
                    assert_eq!(self.spells.insert((it.topic, it.partition), place), None);
                    journal.spells.push(Spell {
                        role: self.role,
                        log,
                        start,
                        began: now(),
                        deliveries: Vec::new(),
                        committed: Vec::new(),
                        end: (Ending::Broken, i64::MAX),
                    });
                }
            }
            Event::Batch(batch) => {
                let spell = self.spells[&(batch.topic, batch.partition)];
                desk.received += batch.records.len();
                for record in batch.records {
                    let (id, offset, retries) = (record.id, record.offset(), record.retries);
                    let (content, deliveries) =
                        (content(record), &mut journal.spells[spell].deliveries);
                    let kind = content.headers[0].0.parse().unwrap();
                    let delivery = deliveries.len();
                    self.jobs.push(Job {
                        id,
                        kind,
                        retries,
                        spell,
                        delivery,
                    });
                    let (digest, at) = (content.digest(), now());
                    deliveries.push(Delivery {
                        offset,
                        digest,
                        at,
                        acked: None,
                        is_nacked: false,
                    });
                }
                journal.most_out = journal.most_out.max(self.jobs.len());
                let is_fatal = self.jobs.iter().any(|it| it.kind == Kind::Killer);
                return (is_fatal && self.role != Role::Listener).then_some(Ending::Killed);
            }
            Event::Committed(committed) => {
                for it in committed.offsets {
                    let heard = (it.offset(), now());
                    journal.spells[self.spells[&(it.topic, it.partition)]]
                        .committed
                        .push(heard);
                }
            }
            Event::Revoked(revoked) => {
                let ending = match (revoked.lost, &self.requests) {
                    (true, _) => Ending::Lost,
                    (false, None) => Ending::Abandoned,
                    (false, Some(_)) => Ending::Clean,
                };
                for it in revoked.partitions {
                    let spell = self.spells.remove(&(it.topic, it.partition)).unwrap();
                    journal.spells[spell].end = (ending, now());
                    // Their answers must move nothing, so the journal has none.
                    let void = self.jobs.extract_if(.., |job| job.spell == spell);
                    self.stale.extend(void.map(|job| job.id));
                }
            }
            Event::Notice(it) if self.role != Role::Listener => journal.notices.push(Notice {
                reason: it.problem.unwrap().reason,
                topic: it.topic,
                partition: it.partition,
                offset: it.offset,
                at: now(),
            }),
            Event::Reply(reply) if !reply.command_id.is_empty() => {
                desk.is_paused = reply.command_id == PAUSE && reply.problem.is_none();
            }
            _ => {}
        }
        desk.owns = self.spells.len();
        None
    }

    fn work(&mut self) -> Option<Ending> {
        let mut desk = self.desk.lock().unwrap();
        let may_exit = desk.is_ready || desk.is_dismissed;
        if let Some(exit) = desk.exit.take_if(|_| may_exit) {
            (self.is_closing, desk.is_ready) = (true, false);
            match exit {
                Exit::Close => self.send(Command::Close(v1::Close {}), ""),
                Exit::HalfClose => self.requests = None,
                Exit::Cancel => return Some(Ending::Abandoned),
            }
        }
        match (
            std::mem::replace(&mut self.asked_pause, desk.wants_pause),
            desk.wants_pause,
        ) {
            (false, true) => self.send(pause(Vec::new()), PAUSE),
            (true, false) => self.send(resume(Vec::new()), RESUME),
            _ => {}
        }
        let is_busy = !self.jobs.is_empty();
        desk.misdeeds +=
            usize::from(desk.mood == Mood::Deaf || desk.mood != Mood::Willing && is_busy);
        if is_busy
            && self.requests.is_some()
            && !matches!(desk.mood, Mood::Deaf | Mood::Withholding)
        {
            self.answer(desk.mood);
        }
        None
    }

    /// Most of its jobs, in any order, as a pool of workers finishes them.
    fn answer(&mut self, mood: Mood) {
        self.random.shuffle(&mut self.jobs);
        let done = self.jobs.split_off(self.jobs.len() / 3);
        let (mut acks, mut nacks, mut journal) = (Vec::new(), Vec::new(), self.journal.lock());
        for job in done {
            let fails = match job.kind {
                _ if self.role == Role::Listener => false,
                Kind::Poison => true,
                _ if mood == Mood::Nacking => job.retries < 2,
                kind => kind == Kind::Flaky && job.retries == 0,
            };
            let delivery = &mut journal.spells[job.spell].deliveries[job.delivery];
            (delivery.acked, delivery.is_nacked) = ((!fails).then(now), fails);
            if fails { &mut nacks } else { &mut acks }.push(job.id);
        }
        drop(journal);
        self.stale.drain(..self.stale.len().saturating_sub(200));
        self.stale.extend(acks.iter().chain(&nacks));
        let ack = |ids| Command::Ack(v1::Ack { ids, through: 0 });
        let delay = millis(0).filter(|_| mood == Mood::Nacking);
        let nack = |ids| {
            Command::Nack(v1::Nack {
                ids,
                delay,
                ..Default::default()
            })
        };
        self.send(ack(acks), "");
        self.send(nack(nacks), "");
        if mood == Mood::Confusing {
            self.send(ack(self.stale.clone()), "");
            self.send(nack(self.stale.clone()), "");
            // One invented id voids the whole Ack, so the jobs beside it stay unanswered.
            let unanswered = self.jobs.iter().map(|it| it.id);
            self.send(ack(unanswered.chain([u64::MAX]).collect()), "");
        }
    }
}

fn content(record: v1::ConsumedRecord) -> Content {
    let header = |it: v1::Header| match it.value {
        Some(v1::header::Value::ValueBytes(bytes)) => (it.key, Some(bytes.into())),
        _ => (it.key, None),
    };
    Content {
        timestamp: record.timestamp_ms(),
        key: match record.key {
            Some(Key::KeyBytes(bytes)) => Some(bytes.into()),
            _ => None,
        },
        value: match record.value {
            Some(Value::ValueBytes(bytes)) => Some(bytes.into()),
            _ => None,
        },
        headers: record.headers.into_iter().map(header).collect(),
    }
}
