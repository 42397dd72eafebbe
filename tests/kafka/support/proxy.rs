//! A TCP proxy on loopback that can delay, fall silent and reset.

use std::{
    io,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpSocket, TcpStream,
        tcp::{ReadHalf, WriteHalf},
    },
    sync::watch,
    task::JoinSet,
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::transport::Channel;

/// An API key of Kafka's.
pub const END_TXN: i16 = 26;

/// What happens to bytes on their way. Those that are held arrive when it clears.
#[derive(Clone, Copy, Debug, Default)]
pub struct LinkState {
    pub delay: Duration,
    pub holds_requests: bool,
    pub holds_replies: bool,
    /// A Kafka API key. Such a request arrives, and its connection breaks in place of the reply.
    pub loses_replies_to: Option<i16>,
}

#[derive(Default)]
struct Connection {
    first_bytes: OnceLock<Vec<u8>>,
    reset: CancellationToken,
    loses_next_reply: AtomicBool,
}

#[derive(Default)]
struct Shared {
    link_state: watch::Sender<LinkState>,
    accepted_count: AtomicUsize,
    affected_count: AtomicUsize,
    connections: Mutex<Vec<Weak<Connection>>>,
}

pub struct Proxy {
    pub address: String,
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    /// Sends connections to each of `targets` in turn.
    pub async fn to(targets: &[&str]) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let targets: Vec<_> = targets.iter().map(|target| target.to_string()).collect();
        let shared = Arc::<Shared>::default();
        let ours = shared.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            for target in targets.iter().cycle() {
                let (near, _) = listener.accept().await.unwrap();
                ours.accepted_count.fetch_add(1, Ordering::Relaxed);
                while connections.try_join_next().is_some() {}
                connections.spawn(ours.clone().carry(near, target.clone()));
            }
        });
        Self {
            address,
            shared,
            _task: AbortOnDropHandle::new(task),
        }
    }

    pub fn channel(&self) -> Channel {
        Channel::from_shared(format!("http://{}", self.address))
            .unwrap()
            .connect_lazy()
    }

    pub fn set(&self, link_state: LinkState) {
        self.shared.link_state.send_replace(link_state);
    }

    /// The connections stay open, and carry nothing more.
    pub fn freeze(&self) {
        self.set(LinkState {
            holds_requests: true,
            holds_replies: true,
            ..LinkState::default()
        });
    }

    pub fn accepted_count(&self) -> usize {
        self.shared.accepted_count.load(Ordering::Relaxed)
    }

    /// How often bytes have been delayed or held, or a connection reset.
    pub fn affected_count(&self) -> usize {
        self.shared.affected_count.load(Ordering::Relaxed)
    }

    /// Breaks every connection, and drops what is held.
    pub fn reset(&self) {
        for connection in self.shared.open() {
            self.shared.affected_count.fetch_add(1, Ordering::Relaxed);
            connection.reset.cancel();
        }
    }

    /// How many open connections began with this text, as a Kafka client's do with its id.
    pub fn connections_of(&self, client: &str) -> usize {
        let is_its = |connection: &&Arc<Connection>| {
            (connection.first_bytes.get())
                .is_some_and(|byte| String::from_utf8_lossy(byte).contains(client))
        };
        self.shared.open().iter().filter(is_its).count()
    }
}

impl Shared {
    fn open(&self) -> Vec<Arc<Connection>> {
        let mut all = self.connections.lock().unwrap();
        all.retain(|connection| connection.strong_count() > 0);
        all.iter().filter_map(Weak::upgrade).collect()
    }

    async fn carry(self: Arc<Self>, mut near: TcpStream, target: String) -> io::Result<()> {
        let mut far = TcpStream::connect(target).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        let connection = Arc::<Connection>::default();
        (self.connections.lock().unwrap()).push(Arc::downgrade(&connection));
        let (from_near, to_near) = near.split();
        let (from_far, to_far) = far.split();
        tokio::select! {
            ended = self.forward(&connection, from_near, to_far, |link| link.holds_requests) => ended,
            ended = self.forward(&connection, from_far, to_near, |link| link.holds_replies) => ended,
            () = connection.reset.cancelled() => near.set_zero_linger().and(far.set_zero_linger()),
        }
    }

    async fn forward(
        &self,
        connection: &Connection,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        is_held: fn(&LinkState) -> bool,
    ) -> io::Result<()> {
        let mut buffer = vec![0; 64 << 10];
        let mut link_state = self.link_state.subscribe();
        loop {
            let read = from.read(&mut buffer).await;
            let now = *link_state.borrow();
            if is_held(&now) || !now.delay.is_zero() {
                self.affected_count.fetch_add(1, Ordering::Relaxed);
                tokio::time::sleep(now.delay).await;
                drop(link_state.wait_for(|state| !is_held(state)).await);
            }
            let bytes = &buffer[..read?];
            if bytes.is_empty() {
                return Ok(());
            }
            connection.first_bytes.get_or_init(|| bytes.into());
            let is_it = |key: i16| {
                let size = (bytes.len() as i32 - 4).to_be_bytes();
                bytes.starts_with(&[&size[..], &key.to_be_bytes()].concat())
            };
            if (connection.loses_next_reply)
                .swap(now.loses_replies_to.is_some_and(is_it), Ordering::Relaxed)
            {
                self.affected_count.fetch_add(1, Ordering::Relaxed);
                return Ok(());
            }
            to.write_all(bytes).await?;
        }
    }
}
