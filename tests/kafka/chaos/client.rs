//! A client that opens sessions until it is dismissed, and misbehaves when it is told to.

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use tokio_util::task::AbortOnDropHandle;
use tonic::transport::Channel;

use super::{
    journal::{Millis, Role, SharedJournal},
    session::ClientSession,
};
use crate::support::{OpenExt, Proxy, millis, v1};

pub const WINDOW: u32 = 500;
pub const DRAIN_MS: Millis = 6000;
pub const ACK_TIMEOUT_MS: u64 = 8000;
/// In each session's Kafka client id.
pub const CLIENT_ID: &str = "chaos-client";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Behavior {
    #[default]
    Willing,
    Deaf,
    Withholding,
    Nacking,
    /// Nacks every record, as in an outage of its database.
    Failing,
    /// Adds repeated, stale and invented ids to its acks.
    Confusing,
    /// Takes a partition back by some hundred records, now and then.
    Seeking,
    /// Subscribes to fewer topics.
    Narrowed,
}

#[derive(Clone, Copy, Debug)]
pub enum Exit {
    Close,
    Cancel,
    HalfClose,
}

/// Where a client finds its orders, and shows how it fares.
#[derive(Default)]
pub struct ClientState {
    pub behavior: Behavior,
    /// Taken when it is carried out.
    pub exit: Option<Exit>,
    /// The topic whose partitions it keeps paused.
    pub pauses: Option<String>,
    pub is_dismissed: bool,
    /// Its session has had an Assigned, and is not ending.
    pub is_ready: bool,
    pub is_circuit_open: bool,
    pub owns: usize,
    pub received: usize,
    /// How often its behavior has made a difference.
    pub misdeeds: usize,
}

pub struct Client {
    pub proxy: Proxy,
    state: Arc<Mutex<ClientState>>,
    task: AbortOnDropHandle<()>,
}

impl Client {
    pub fn start(
        index: usize,
        proxy: Proxy,
        role: Role,
        open: v1::Open,
        seed: u64,
        journal: SharedJournal,
    ) -> Self {
        let open = open.windowed(|window| {
            (window.max_records, window.ack_timeout) = (WINDOW, millis(ACK_TIMEOUT_MS))
        });
        let open = open.with(|open| {
            open.one_per_key = role == Role::KeyedWorker;
            if role == Role::OrderedWorker {
                open.order = v1::Order::Partition.into();
            }
            open.drain_timeout = millis(DRAIN_MS as u64);
            open.client_id = CLIENT_ID.into();
        });
        let state = Arc::<Mutex<ClientState>>::default();
        let address = proxy.address.clone();
        let ours = state.clone();
        let task = tokio::spawn(async move {
            let mut random = fastrand::Rng::with_seed(seed);
            while !ours.lock().unwrap().is_dismissed {
                let channel = Channel::from_shared(format!("http://{address}")).unwrap();
                let session =
                    ClientSession::new((index, role), &open, &ours, &journal, random.fork());
                session.run(channel.connect_lazy()).await;
                tokio::time::sleep(Duration::from_millis(random.u64(20..200))).await;
            }
        });
        Self {
            proxy,
            state,
            task: AbortOnDropHandle::new(task),
        }
    }

    pub fn state(&self) -> MutexGuard<'_, ClientState> {
        self.state.lock().unwrap()
    }

    pub fn stop(&self) {
        let mut state = self.state();
        state.is_dismissed = true;
        state.exit = Some(Exit::Close);
    }

    pub fn is_gone(&self) -> bool {
        self.task.is_finished()
    }
}
