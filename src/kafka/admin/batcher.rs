//! Merges calls about single groups, made at the same moment, into one request for each broker.
//!
//! Invariant: no call waits for another to arrive, and each has its own outcome.

use std::{collections::HashMap, sync::Arc};

use itertools::Itertools;
use parking_lot::Mutex;
use tokio::{
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::{
    kafka::{Client, Error, Fault, wire::timed_out},
    model::{Broker, limits::MIB},
};

const GROUPS_PER_REQUEST: usize = 250;
const ID_BYTES_PER_REQUEST: usize = MIB;

pub type ByGroup<T> = HashMap<String, Result<T, Error>>;

/// A request that can name many groups.
pub trait GroupRequest: 'static {
    type Output: Clone + Send;
    const IS_WRITE: bool = false;

    /// No group repeats. With no `broker`, any will do.
    fn send(
        client: &Client,
        broker: Option<&Broker>,
        groups: &[String],
        deadline: Instant,
    ) -> impl Future<Output = Result<ByGroup<Self::Output>, Error>> + Send;
}

struct Call<T> {
    group: String,
    deadline: Instant,
    reply: oneshot::Sender<Result<T, Error>>,
}

type Batch<T> = Arc<Mutex<Vec<Call<T>>>>;
/// For each broker, the batch that takes more calls, and the bytes of its group ids.
type OpenBatches<T> = HashMap<Option<Broker>, (Batch<T>, usize)>;

pub struct Batcher<R: GroupRequest> {
    open: Mutex<OpenBatches<R::Output>>,
}

impl<R: GroupRequest> Default for Batcher<R> {
    fn default() -> Self {
        Self {
            open: Mutex::default(),
        }
    }
}

impl<R: GroupRequest> Batcher<R> {
    pub async fn call(
        self: &Arc<Self>,
        client: &Client,
        broker: Option<&Broker>,
        group: &str,
        deadline: Instant,
    ) -> Result<R::Output, Error> {
        let (reply, answer) = oneshot::channel();
        self.add(
            client,
            broker.cloned(),
            Call {
                group: group.to_owned(),
                deadline,
                reply,
            },
        );
        let answer = client.deadline(deadline).limit(answer).await?;
        answer.unwrap_or_else(|_| Err(timed_out()))
    }

    fn add(self: &Arc<Self>, client: &Client, broker: Option<Broker>, call: Call<R::Output>) {
        let mut open = self.open.lock();
        let (batch, bytes) = open.entry(broker.clone()).or_insert_with(|| {
            let batch = Batch::default();
            // It ends by the deadlines of its calls.
            tokio::spawn(
                self.clone()
                    .flush(client.clone(), broker.clone(), batch.clone()),
            );
            (batch, 0)
        });
        *bytes += call.group.len();
        batch.lock().push(call);
        if batch.lock().len() >= GROUPS_PER_REQUEST || *bytes >= ID_BYTES_PER_REQUEST {
            open.remove(&broker);
        }
    }

    async fn flush(
        self: Arc<Self>,
        client: Client,
        broker: Option<Broker>,
        batch: Batch<R::Output>,
    ) {
        // The task that made the first call can make its others meanwhile.
        tokio::task::yield_now().await;
        self.open
            .lock()
            .retain(|_, (open, _)| !Arc::ptr_eq(open, &batch));
        let mut calls = std::mem::take(&mut *batch.lock());
        calls.retain(|call| !call.reply.is_closed() && Instant::now() < call.deadline);
        let deadlines = calls.iter().map(|call| call.deadline);
        let Some(deadline) = (if R::IS_WRITE {
            deadlines.min()
        } else {
            deadlines.max()
        }) else {
            return;
        };
        let groups = calls
            .iter()
            .map(|call| &call.group)
            .unique()
            .cloned()
            .collect_vec();
        let request = R::send(&client, broker.as_ref(), &groups, deadline);
        let outcomes = if R::IS_WRITE {
            // A caller that gives up cannot stop this task, so no throttle may delay the write.
            let in_time = timeout_at(deadline, request).await;
            in_time.unwrap_or_else(|_| Err(timed_out()))
        } else {
            request.await
        };
        for call in calls {
            let outcome = match outcomes.as_ref().map(|outcomes| outcomes.get(&call.group)) {
                Ok(Some(outcome)) => outcome.clone(),
                Ok(None) => Err(Fault::Retriable.because("Kafka's answer left the group out")),
                Err(error) => Err(error.clone()),
            };
            call.reply.send(outcome).ok();
        }
    }
}

/// For a broker whose version of a request takes one group.
pub async fn one_by_one<T, F: Future<Output = Result<T, Error>>>(
    groups: &[String],
    send: impl Fn(String) -> F,
) -> ByGroup<T> {
    let outcomes = futures_util::future::join_all(groups.iter().cloned().map(send)).await;
    groups.iter().cloned().zip(outcomes).collect()
}
