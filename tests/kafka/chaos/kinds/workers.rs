//! Clients that open again whatever ends their session.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic_types::StatusExt;

use super::{
    checks::{Jobs, always_fails},
    scratch,
};
use crate::support::*;

/// Among the endings, it stands for a session whose place the next one took.
pub const TAKEOVER: &str = "a takeover";

pub struct Worker {
    pub proxy: Proxy,
    /// Ends its session with Close.
    pub rejoin: Arc<Notify>,
    /// The records that it has got in transactional sessions.
    copied: Arc<AtomicUsize>,
    /// Those of the scratch topic, which are not among them.
    scratched: Arc<AtomicUsize>,
    stop: CancellationToken,
    task: AbortOnDropHandle<Vec<String>>,
}

impl Worker {
    pub fn start(proxy: Proxy, open: v1::Open, jobs: Arc<Mutex<Jobs>>) -> Self {
        let (rejoin, copied) = (Arc::<Notify>::default(), Arc::<AtomicUsize>::default());
        let stop = CancellationToken::new();
        let proxy_channel = proxy.connector();
        let scratched = Arc::<AtomicUsize>::default();
        let shared = (
            rejoin.clone(),
            copied.clone(),
            scratched.clone(),
            stop.clone(),
        );
        let task = tokio::spawn(async move {
            let (rejoin, copied, scratched, stop) = shared;
            let answer = |record: &v1::ConsumedRecord| {
                let (number, ids) = (order_number(record), vec![record.id]);
                if number >= scratch::FIRST_NUMBER {
                    scratched.fetch_add(1, Relaxed);
                    // An ack without outputs is settled even while a write is stalled.
                    if open.one_per_key && number % 2 == 0 {
                        return ack_with(ids, scratch::OUTPUT, vec![copy_of(record)]);
                    }
                    return plain_ack(ids);
                }
                copied.fetch_add(open.transactional.into(), Relaxed);
                let fails = always_fails(number) || record.retries == 0 && is_one_in(200, number);
                if !open.transactional {
                    jobs.lock().on_delivered(number, record.retries, !fails);
                }
                match (fails, open.transactional) {
                    (true, _) => Command::Nack(v1::Nack {
                        ids,
                        ..Default::default()
                    }),
                    (_, true) => ack_with(ids, "output", vec![copy_of(record)]),
                    (_, false) => plain_ack(ids),
                }
            };
            let mut endings = Vec::new();
            let mut shuffler = Shuffler::default();
            while !stop.is_cancelled() {
                let close = async { _ = stop.run_until_cancelled(rejoin.notified()).await };
                let handle = |_: &v1::Batch, record: &v1::ConsumedRecord| (answer(record), ());
                let session = shuffler.run(proxy_channel(), open.clone(), close, handle, drop);
                if let Err(status) = session.await {
                    endings.extend(status.get_details_error_info().map(|info| info.reason));
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
            endings.extend(vec![TAKEOVER.into(); shuffler.takeovers]);
            endings
        });
        Self {
            proxy,
            rejoin,
            copied,
            scratched,
            stop,
            task: AbortOnDropHandle::new(task),
        }
    }

    pub fn copied(&self) -> usize {
        self.copied.load(Relaxed)
    }

    pub fn scratched(&self) -> usize {
        self.scratched.load(Relaxed)
    }

    /// Returns the reasons with which its sessions were ended.
    pub async fn close(self) -> Vec<String> {
        self.stop.cancel();
        self.task.await.unwrap()
    }
}
