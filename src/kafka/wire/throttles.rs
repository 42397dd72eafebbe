//! Until when each broker has asked one client id to wait (KIP-219).
//!
//! A broker has a quota for produced bytes, one for fetched bytes and one for its own time. So a
//! throttle holds back only requests of the kind that it was given for.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kafka_protocol::messages::ApiKey;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::kafka::codec::Api;

/// After this long, a request goes out on another connection, and finds out whether the quota holds.
pub const MAX_THROTTLE: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Quota {
    Produce,
    Fetch,
    Request,
}

impl Quota {
    pub fn of<A: Api>() -> Self {
        match ApiKey::try_from(A::KEY) {
            Ok(ApiKey::Produce) => Self::Produce,
            Ok(ApiKey::Fetch | ApiKey::ShareFetch) => Self::Fetch,
            _ => Self::Request,
        }
    }
}

/// By the broker's address.
#[derive(Default)]
pub struct Throttles(Mutex<HashMap<(Arc<str>, Quota), Instant>>);

impl Throttles {
    pub fn add(&self, address: &Arc<str>, quota: Quota, until: Instant) {
        let now = Instant::now();
        if now < until {
            let mut all = self.0.lock();
            all.retain(|_, until| now < *until);
            all.insert((address.clone(), quota), until.min(now + MAX_THROTTLE));
        }
    }

    pub fn end(&self, address: &Arc<str>, quota: Quota) -> Option<Instant> {
        self.0.lock().get(&(address.clone(), quota)).copied()
    }

    /// Unset if no broker throttles now.
    pub fn last_end(&self, quota: Quota) -> Option<Instant> {
        let all = self.0.lock();
        let ends = all.iter().filter(|((_, of), _)| *of == quota);
        let last = ends.map(|(_, until)| *until).max();
        last.filter(|&until| Instant::now() < until)
    }
}
