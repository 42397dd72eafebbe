//! One session of a client, written into the journal as it goes.

mod answers;
mod events;
mod rounds;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    time::Duration,
};

use tokio::{
    sync::mpsc::{self, error::TrySendError},
    time::MissedTickBehavior,
};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, transport::Channel};
use tonic_types::StatusExt;

use super::{
    client::{Behavior, ClientState, Exit},
    journal::{Ending, Kind, Millis, Role, Seek, SharedJournal, now},
};
use crate::support::{
    Command, listed, pause, request, resume,
    v1::{self, consumer_service_client::ConsumerServiceClient},
};

/// A record that waits for its answer.
struct Job {
    id: u64,
    kind: Kind,
    round: u64,
    assignment: usize,
    delivery: usize,
}

/// A command that waits for its Reply. Numbers are places in the journal.
enum Asked {
    Ack(Vec<Job>),
    Nack(Vec<Job>),
    Commit {
        assignments: Vec<usize>,
        sent: Millis,
    },
    Seek {
        assignment: usize,
        seek: usize,
    },
}

type Partition = (String, Option<i32>);

pub struct ClientSession<'a> {
    client: usize,
    role: Role,
    open: &'a v1::Open,
    state: &'a Mutex<ClientState>,
    journal: &'a SharedJournal,
    random: fastrand::Rng,
    requests: Option<mpsc::Sender<v1::SubscribeRequest>>,
    opened: v1::Opened,
    /// Their places in the journal.
    assignments: BTreeMap<Partition, usize>,
    jobs: Vec<Job>,
    /// By assignment: the records of lower rounds are dropped.
    lowest_rounds: BTreeMap<usize, u64>,
    /// By assignment and offset. An open circuit does not count their failures.
    flaky_failures: BTreeSet<(usize, i64)>,
    /// Its place in the journal, while the circuit is open.
    opening: Option<usize>,
    last_id: u64,
    /// Ids that are answered already.
    stale: Vec<u64>,
    asked: BTreeMap<String, Asked>,
    commands: u64,
    paused: BTreeSet<Partition>,
    /// Its records wait for the Seek's Reply, which says whether their acks would count.
    seeking: Option<usize>,
    is_narrowed: bool,
    is_closing: bool,
}

impl<'a> ClientSession<'a> {
    pub fn new(
        (client, role): (usize, Role),
        open: &'a v1::Open,
        state: &'a Mutex<ClientState>,
        journal: &'a SharedJournal,
        random: fastrand::Rng,
    ) -> Self {
        Self {
            client,
            role,
            open,
            state,
            journal,
            random,
            requests: None,
            opened: v1::Opened::default(),
            assignments: BTreeMap::new(),
            jobs: Vec::new(),
            lowest_rounds: BTreeMap::new(),
            flaky_failures: BTreeSet::new(),
            opening: None,
            last_id: 0,
            stale: Vec::new(),
            asked: BTreeMap::new(),
            commands: 0,
            paused: BTreeSet::new(),
            seeking: None,
            is_narrowed: false,
            is_closing: false,
        }
    }

    pub async fn run(mut self, channel: Channel) {
        let outcome = self.run_stream(channel).await;
        let mut journal = self.journal.lock();
        let reason = outcome
            .as_ref()
            .err()
            .and_then(StatusExt::get_details_error_info);
        if reason
            .as_ref()
            .is_some_and(|info| info.reason == "INTERNAL")
        {
            journal.crashes.push(format!("{outcome:?}"));
        }
        if reason.is_some() || matches!(outcome, Ok(None)) {
            journal.sessions_heard_out.insert(self.opened.session_id);
        }
        let ending = outcome.ok().flatten().unwrap_or(Ending::Broken);
        for &assignment in self.assignments.values() {
            journal.assignments[assignment].end = (ending, now());
        }
        for asked in self.asked.values() {
            if let Asked::Seek { seek, .. } = asked {
                journal.seeks[*seek].ended = now();
            }
        }
        drop(journal);
        let mut state = self.state.lock().unwrap();
        state.is_ready = false;
        state.is_circuit_open = false;
        state.owns = 0;
    }

    /// Says how the client ended the stream, unless the server did.
    async fn run_stream(&mut self, channel: Channel) -> Result<Option<Ending>, Status> {
        let (requests, outbound) = mpsc::channel(100_000);
        self.requests = Some(requests);
        self.send(Command::Open(self.open.clone()), "");
        let mut client = ConsumerServiceClient::new(channel);
        let call = client.subscribe(ReceiverStream::new(outbound));
        let mut stream = call.await?.into_inner();
        let mut ticks = tokio::time::interval(Duration::from_millis(10));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let reads = self.state.lock().unwrap().behavior != Behavior::Deaf;
            let ending = tokio::select! {
                response = stream.message(), if reads => match response? {
                    Some(response) => self.on_event(response.event.unwrap()),
                    None => return Ok(None),
                },
                _ = ticks.tick() => self.work(),
            };
            if ending.is_some() {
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

    fn ask(&mut self, command: Command, asked: Asked) {
        self.commands += 1;
        self.send(command, &self.commands.to_string());
        self.asked.insert(self.commands.to_string(), asked);
    }

    fn work(&mut self) -> Option<Ending> {
        let mut state = self.state.lock().unwrap();
        let may_exit = state.is_ready || state.is_dismissed;
        if let Some(exit) = state.exit.take_if(|_| may_exit) {
            self.is_closing = true;
            state.is_ready = false;
            match exit {
                Exit::Close => self.send(Command::Close(v1::Close {}), ""),
                Exit::HalfClose => self.requests = None,
                Exit::Cancel => return Some(Ending::Cancelled),
            }
        }
        self.pause_only(state.pauses.as_ref());
        let is_busy = !self.jobs.is_empty();
        state.misdeeds += usize::from(match state.behavior {
            Behavior::Willing => false,
            Behavior::Deaf => true,
            Behavior::Seeking => self.random.u8(..20) == 0 && self.seek_back(),
            Behavior::Narrowed => self.is_narrowed,
            _ => is_busy,
        });
        if state.is_ready {
            self.narrow(state.behavior == Behavior::Narrowed);
        }
        if is_busy
            && self.requests.is_some()
            && !matches!(state.behavior, Behavior::Deaf | Behavior::Withholding)
        {
            self.answer(state.behavior);
        }
        None
    }

    fn pause_only(&mut self, topic: Option<&String>) {
        let wanted = self
            .assignments
            .keys()
            .filter(|(name, _)| Some(name) == topic);
        let wanted = BTreeSet::from_iter(wanted.cloned());
        let alone = |(topic, index): &Partition| listed(topic, index.as_slice());
        wanted
            .difference(&self.paused)
            .for_each(|partition| self.send(pause(alone(partition)), ""));
        self.paused
            .difference(&wanted)
            .for_each(|partition| self.send(resume(alone(partition)), ""));
        self.paused = wanted;
    }

    /// The other members go on with the topics that it leaves out.
    fn narrow(&mut self, is_narrowed: bool) {
        if std::mem::replace(&mut self.is_narrowed, is_narrowed) != is_narrowed {
            let mut topics = self.open.topics.clone().unwrap();
            topics.exclude_pattern = if is_narrowed { ".*-steady" } else { "" }.into();
            let topics = Some(topics);
            let partitions = Vec::new();
            self.send(
                Command::Resubscribe(v1::Resubscribe { topics, partitions }),
                "",
            );
        }
    }

    /// Returns whether it sent a Seek. It goes below the commit, so that no record is passed.
    fn seek_back(&mut self) -> bool {
        let mut journal = self.journal.lock();
        let steady = self
            .assignments
            .iter()
            .filter(|((topic, _), _)| topic.ends_with("-steady"));
        let chosen = self
            .random
            .choice(Vec::from_iter(steady.map(|(_, &assignment)| assignment)));
        let Some(assignment) = chosen.filter(|_| self.seeking.is_none() && !self.is_closing) else {
            return false;
        };
        let current = &journal.assignments[assignment];
        let committed = current
            .committed
            .last()
            .map_or(current.start, |commit| commit.0);
        let log = current.log.clone();
        let offset = (committed - self.random.i64(0..300)).max(0);
        let offsets = vec![v1::PartitionOffset {
            leader_epoch: None,
            topic: log.topic.to_string(),
            partition: Some(log.partition),
            offset: Some(offset),
            topic_id: log.topic_id.to_string(),
        }];
        let seek = journal.seeks.len();
        journal.seeks.push(Seek {
            log,
            offset,
            sent: now(),
            ended: Millis::MAX,
        });
        drop(journal);
        self.seeking = Some(assignment);
        self.ask(
            Command::Seek(v1::Seek {
                offsets,
                ..Default::default()
            }),
            Asked::Seek { assignment, seek },
        );
        true
    }
}
