//! A TCP proxy on loopback that can delay, slow down, fall silent and reset. As a relay in front of
//! Kafka, it can also change the broker's replies.

use std::{
    collections::HashMap,
    io,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Buf;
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
    /// For each connection and direction.
    pub bytes_per_second: Option<u32>,
    pub holds_requests: bool,
    pub holds_replies: bool,
    /// A Kafka API key. Such a request arrives, and its connection breaks in place of the reply.
    pub loses_replies_to: Option<i16>,
}

/// A reply of Kafka's, on its way through a relay.
pub struct KafkaReply<'a> {
    pub api_key: i16,
    pub version: i16,
    /// What follows the correlation id. In flexible versions of every API but ApiVersions, the first
    /// byte is the header's count of tagged fields.
    pub body: &'a mut Vec<u8>,
}

type ReplyEditor = Box<dyn FnMut(KafkaReply) + Send>;

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Requests,
    Replies,
}

impl Direction {
    fn is_held(self, link: &LinkState) -> bool {
        match self {
            Self::Requests => link.holds_requests,
            Self::Replies => link.holds_replies,
        }
    }
}

#[derive(Default)]
struct Connection {
    /// In a relay, the API key and version of each unanswered request, by its correlation id.
    unanswered: Mutex<HashMap<i32, (i16, i16)>>,
    first_bytes: OnceLock<Vec<u8>>,
    reset: CancellationToken,
    loses_next_reply: AtomicBool,
}

#[derive(Default)]
struct Shared {
    is_relay: bool,
    editor: Mutex<Option<ReplyEditor>>,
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
        Self::start(targets, Shared::default())
    }

    /// Carries whole frames of Kafka's protocol, so the broker's listener must be plain.
    pub async fn relay(broker: &str) -> Self {
        let shared = Shared {
            is_relay: true,
            ..Shared::default()
        };
        Self::start(&[broker], shared)
    }

    fn start(targets: &[&str], shared: Shared) -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(4096).unwrap();
        let address = listener.local_addr().unwrap().to_string();
        let targets: Vec<_> = targets.iter().map(|target| target.to_string()).collect();
        let shared = Arc::new(shared);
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
        self.connector()()
    }

    /// Each call gives a connection of its own.
    pub fn connector(&self) -> impl Fn() -> Channel + use<> {
        let endpoint = Channel::from_shared(format!("http://{}", self.address)).unwrap();
        move || endpoint.connect_lazy()
    }

    pub fn set(&self, link_state: LinkState) {
        self.shared.link_state.send_replace(link_state);
    }

    /// Shows every reply from now on to `edit`, in place of any earlier editor.
    pub fn edit_replies(&self, edit: impl FnMut(KafkaReply) + Send + 'static) {
        assert!(self.shared.is_relay);
        *self.shared.editor.lock().unwrap() = Some(Box::new(edit));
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

    /// How often bytes have been delayed, slowed or held, or a connection reset.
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
            ended = self.forward(&connection, from_near, to_far, Direction::Requests) => ended,
            ended = self.forward(&connection, from_far, to_near, Direction::Replies) => ended,
            () = connection.reset.cancelled() => near.set_zero_linger().and(far.set_zero_linger()),
        }
    }

    async fn forward(
        &self,
        connection: &Connection,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        direction: Direction,
    ) -> io::Result<()> {
        let mut bytes = Vec::with_capacity(64 << 10);
        let mut link_state = self.link_state.subscribe();
        loop {
            bytes.clear();
            let read = if self.is_relay {
                read_frame(&mut from, &mut bytes).await
            } else {
                from.read_buf(&mut bytes).await
            };
            let now = *link_state.borrow();
            if direction.is_held(&now) || !now.delay.is_zero() {
                self.affected_count.fetch_add(1, Ordering::Relaxed);
                tokio::time::sleep(now.delay).await;
                drop(link_state.wait_for(|state| !direction.is_held(state)).await);
            }
            if read? == 0 {
                return Ok(());
            }
            connection.first_bytes.get_or_init(|| bytes.clone());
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
            if self.is_relay {
                self.relay_frame(connection, direction, &mut bytes);
            }
            self.write_paced(&mut to, &bytes).await?;
        }
    }

    fn relay_frame(&self, connection: &Connection, direction: Direction, frame: &mut Vec<u8>) {
        let mut unanswered = connection.unanswered.lock().unwrap();
        let mut header = &frame[4..];
        if direction == Direction::Requests {
            let request = (header.get_i16(), header.get_i16());
            unanswered.insert(header.get_i32(), request);
        } else if let Some((api_key, version)) = unanswered.remove(&header.get_i32())
            && let Some(edit) = &mut *self.editor.lock().unwrap()
        {
            let body = &mut frame.split_off(8);
            edit(KafkaReply {
                api_key,
                version,
                body,
            });
            frame[..4].copy_from_slice(&(body.len() as i32 + 4).to_be_bytes());
            frame.append(body);
        }
    }

    async fn write_paced(&self, to: &mut WriteHalf<'_>, mut bytes: &[u8]) -> io::Result<()> {
        const PIECES_PER_SECOND: u32 = 20;
        let rate = || self.link_state.borrow().bytes_per_second;
        while let Some(rate) = rate().filter(|_| !bytes.is_empty()) {
            let size = bytes.len().min(rate.div_ceil(PIECES_PER_SECOND) as usize);
            self.affected_count.fetch_add(1, Ordering::Relaxed);
            tokio::time::sleep(Duration::from_secs(size as u64) / rate).await;
            to.write_all(&bytes[..size]).await?;
            bytes = &bytes[size..];
        }
        to.write_all(bytes).await
    }
}

/// The frame includes its four bytes of size.
async fn read_frame(from: &mut ReadHalf<'_>, frame: &mut Vec<u8>) -> io::Result<usize> {
    let size = from.read_u32().await?;
    frame.extend(size.to_be_bytes());
    frame.resize(4 + size as usize, 0);
    from.read_exact(&mut frame[4..]).await
}
