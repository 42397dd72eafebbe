//! What workers did with each record, across all their sessions.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value as Json;

use super::{
    Answer, eventually,
    v1::{self, consumed_record::Value},
};

#[derive(Default)]
struct Entry {
    failures: u32,
    due: Option<Instant>,
    is_acked: bool,
}

#[derive(Default)]
struct State {
    orders: HashMap<u64, Entry>,
    /// The last order that each customer's workers were given.
    last_of_customer: HashMap<String, u64>,
    acked: usize,
    /// For each retry, the time since it was due.
    lateness: Vec<Duration>,
    breaches: Vec<String>,
}

/// For the records of [`super::order`].
#[derive(Clone)]
pub struct WorkLog {
    state: Arc<Mutex<State>>,
    backoff: Vec<Duration>,
    checks_order: bool,
}

impl WorkLog {
    /// For the sessions that this opens.
    pub fn of(open: &v1::Open) -> Self {
        let backoff = open.retry.iter().flat_map(|policy| &policy.backoff);
        Self {
            state: Arc::default(),
            backoff: backoff.map(|&step| step.try_into().unwrap()).collect(),
            checks_order: open.one_per_key,
        }
    }

    /// `fails` gets an order's number, and how often it has failed.
    pub fn worker(
        &self,
        fails: impl Fn(u64, u32) -> bool + Send + 'static,
    ) -> impl FnMut(&v1::ConsumedRecord) -> Answer + Send + 'static {
        let work_log = self.clone();
        move |record| work_log.work(record, &fails)
    }

    fn work(&self, record: &v1::ConsumedRecord, fails: impl Fn(u64, u32) -> bool) -> Answer {
        let now = Instant::now();
        let Some(Value::ValueBytes(value)) = &record.value else {
            panic!("{record:?} is no order");
        };
        let order: Json = serde_json::from_slice(value).unwrap();
        let number = order["order"].as_u64().unwrap();
        let state = &mut *self.state.lock();
        let entry = state.orders.entry(number).or_default();
        let last = (state.last_of_customer).insert(order["customer"].to_string(), number);
        let breaches = [
            (entry.is_acked, "came again"),
            (entry.due > Some(now), "is early"),
            (entry.failures != record.retries, "has lost its count"),
            (self.checks_order && last > Some(number), "is out of order"),
        ];
        let breaches = breaches.into_iter().filter(|breach| breach.0);
        (state.breaches).extend(breaches.map(|(_, what)| format!("order {number} {what}")));
        state.lateness.extend(entry.due.take().map(|due| now - due));
        if !fails(number, entry.failures) {
            state.acked += usize::from(!std::mem::replace(&mut entry.is_acked, true));
            return Answer::Ack;
        }
        entry.failures += 1;
        let step = self
            .backoff
            .iter()
            .take(entry.failures as usize)
            .next_back();
        entry.due = Some(now + *step.unwrap());
        Answer::Backoff
    }

    pub fn acked(&self) -> usize {
        self.state.lock().acked
    }

    pub fn lateness(&self) -> Vec<Duration> {
        self.state.lock().lateness.clone()
    }

    pub async fn reaches(&self, acked: usize) {
        eventually(&format!("{acked} are acked"), async || {
            self.acked() >= acked
        })
        .await;
    }

    /// Fails for a repeat, a retry that is early or miscounted, and a key out of order.
    pub fn check(&self) {
        let breaches = &self.state.lock().breaches;
        let first = &breaches[..breaches.len().min(10)];
        assert!(
            breaches.is_empty(),
            "{} breaches: {first:?}",
            breaches.len()
        );
    }
}
