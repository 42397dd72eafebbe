//! Time limits that leave out what a throttle or a slow link costs, since neither is a failure.

use std::{io, os::fd::RawFd, pin::pin, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::kafka::{Error, Fault, ffi::unacknowledged_bytes};

/// How often a request that waits looks at its socket's send queue.
const QUEUE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub fn timed_out() -> Error {
    Fault::Retriable.because("Kafka did not answer in time")
}

/// The time that a client's requests have spent waiting out throttles, or moving bytes. Time that
/// several of them spend together counts once.
#[derive(Clone, Default)]
pub(super) struct Delays(Arc<Mutex<Counted>>);

#[derive(Default)]
struct Counted {
    total: Duration,
    /// A throttle is counted as it begins, so this may lie ahead.
    until: Option<Instant>,
}

impl Delays {
    fn add(&self, from: Instant, to: Instant) {
        let mut counted = self.0.lock();
        let from = counted.until.map_or(from, |until| until.max(from));
        counted.total += to - from;
        counted.until = Some(to.max(from));
    }

    fn total(&self) -> Duration {
        self.0.lock().total
    }

    fn total_so_far(&self) -> Duration {
        let counted = self.0.lock();
        let ahead = counted.until.map(|until| until - Instant::now());
        counted.total.saturating_sub(ahead.unwrap_or_default())
    }
}

/// For work of several requests. It moves back by the time that throttles and slow links cost the
/// requests of its client.
#[derive(Clone)]
pub struct Deadline {
    first: Instant,
    delays: Delays,
    delays_before: Duration,
}

impl Deadline {
    pub(super) fn new(first: Instant, delays: &Delays) -> Self {
        Self {
            first,
            delays_before: delays.total_so_far(),
            delays: delays.clone(),
        }
    }

    /// Where it lies now.
    pub fn at(&self) -> Instant {
        self.first + self.delays.total().saturating_sub(self.delays_before)
    }

    pub fn has_passed(&self) -> bool {
        Instant::now() >= self.at()
    }

    pub fn limit<T>(
        &self,
        work: impl Future<Output = T>,
    ) -> impl Future<Output = Result<T, Error>> {
        // An async function would hold the state of `work` twice.
        let mut work = Box::pin(work);
        async move {
            loop {
                match timeout_at(self.at(), &mut work).await {
                    Ok(done) => return Ok(done),
                    Err(_) if self.has_passed() => return Err(timed_out()),
                    Err(_) => {}
                }
            }
        }
    }
}

/// The time limit of one request.
pub(super) struct Timer {
    pub deadline: Instant,
    /// How long a transfer that is under way may move nothing.
    stall_timeout: Duration,
    delays: Delays,
    moved_at: Instant,
}

impl Timer {
    pub fn new(deadline: Instant, stall_timeout: Duration, delays: Delays) -> Self {
        Self {
            deadline,
            stall_timeout,
            delays,
            moved_at: Instant::now(),
        }
    }

    pub async fn wait_out(&mut self, throttled_until: Instant) {
        let now = Instant::now();
        if now < throttled_until {
            self.delays.add(now, throttled_until);
            self.deadline += throttled_until - now;
            sleep_until(throttled_until).await;
        }
    }

    pub fn on_request_begun(&mut self) {
        self.moved_at = Instant::now();
    }

    /// The wait until now was the broker's, and not the link's.
    pub fn on_response_begun(&mut self) {
        self.moved_at = Instant::now();
        self.deadline = self.deadline.max(self.moved_at + self.stall_timeout);
    }

    /// A part of a request or of a response has moved, and more is to come.
    pub fn on_progress(&mut self) {
        let now = Instant::now();
        self.delays.add(self.moved_at, now);
        self.moved_at = now;
        self.deadline = self.deadline.max(now + self.stall_timeout);
    }

    /// Limits one read or write. The kernel takes megabytes at once, so only the socket's send
    /// queue shows that a request is still on its way.
    pub async fn limit<T>(
        &mut self,
        socket: RawFd,
        step: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let mut step = pin!(step);
        let mut queued_before = 0;
        loop {
            let check_at = self.deadline.min(Instant::now() + QUEUE_CHECK_INTERVAL);
            if let Ok(done) = timeout_at(check_at, &mut step).await {
                return done;
            }
            let queued = unacknowledged_bytes(socket);
            if queued < queued_before {
                self.on_progress();
            } else if Instant::now() >= self.deadline {
                return Err(io::ErrorKind::TimedOut.into());
            }
            queued_before = queued;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpSocket, TcpStream},
        time::sleep,
    };

    use super::*;

    /// Sends more than the peer takes in time. The peer answers after the deadline.
    async fn exchange(peer_reads: bool) -> io::Result<u8> {
        let listener = TcpSocket::new_v4()?;
        listener.set_recv_buffer_size(4096)?;
        listener.bind(([127, 0, 0, 1], 0).into())?;
        let listener = listener.listen(1)?;
        let mut near = TcpStream::connect(listener.local_addr()?).await?;
        let (mut far, _) = listener.accept().await?;
        let deadline = Instant::now() + Duration::from_secs(2);
        let mut timer = Timer::new(deadline, Duration::from_secs(10), Delays::default());
        let socket = near.as_raw_fd();
        let (mut from_peer, mut to_peer) = near.split();
        let peer = async {
            while Instant::now() < deadline + QUEUE_CHECK_INTERVAL {
                sleep(Duration::from_millis(20)).await;
                if peer_reads {
                    far.read_exact(&mut [0; 1024]).await?;
                }
            }
            far.write_u8(7).await?;
            std::future::pending().await
        };
        let request = async {
            to_peer.write_all(&[0; 500_000]).await?;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            answer = timer.limit(socket, from_peer.read_u8()) => answer,
            failed = peer => failed,
            failed = request => failed,
        }
    }

    #[tokio::test]
    async fn a_request_that_still_leaves_the_send_queue_does_not_time_out() {
        let (slow, frozen) = tokio::join!(exchange(true), exchange(false));
        assert_eq!(slow.unwrap(), 7);
        assert_eq!(frozen.unwrap_err().kind(), io::ErrorKind::TimedOut);
    }

    #[test]
    fn requests_that_wait_out_one_throttle_move_a_deadline_once() {
        let (now, hour) = (Instant::now(), Duration::from_secs(3600));
        let delays = Delays::default();
        let before = Deadline::new(now, &delays);
        delays.add(now, now + hour);
        let during = Deadline::new(now, &delays);
        delays.add(now + hour / 2, now + hour);
        assert_eq!(before.at(), now + hour);
        assert!((now + hour / 2..=now + hour).contains(&during.at()));
    }
}
