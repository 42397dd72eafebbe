//! Sends group calls straight to their coordinators, for work on many groups.
//!
//! librdkafka remembers the coordinators of only 11 groups, so it would ask before nearly every
//! call, and double the requests.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::time::Instant;

use super::Admin;
use crate::model::{Broker, OFFSETS_TOPIC, offsets_partition};

/// Fewer groups than this are not worth the look.
const LEAST_GROUPS: usize = 8;

pub struct Routes {
    /// A group's coordinator leads its partition of the offsets log.
    leaders: Vec<Option<Broker>>,
    /// A call failed, so a coordinator may have moved.
    is_doubted: AtomicBool,
}

impl Routes {
    pub fn coordinator(&self, group: &str) -> Option<i32> {
        let leader =
            self.leaders[offsets_partition(group, self.leaders.len() as i32) as usize].as_ref();
        leader
            .filter(|_| !self.is_doubted.load(Relaxed))
            .map(|broker| broker.id)
    }

    pub fn doubt(&self) {
        self.is_doubted.store(true, Relaxed);
    }
}

impl Admin {
    /// For one piece of work on this many groups. Where the offsets log is hidden, and after any
    /// failure, its calls look for their coordinators as usual.
    pub async fn routed(&self, groups: usize, deadline: Instant) -> Self {
        if groups < LEAST_GROUPS {
            return self.clone();
        }
        let mut topic_metadata = self
            .topic_metadata([OFFSETS_TOPIC.into()].into(), deadline)
            .await;
        let metadata = topic_metadata.remove(OFFSETS_TOPIC).and_then(Result::ok);
        let routes = metadata
            .filter(|metadata| !metadata.leaders.is_empty())
            .map(|metadata| Routes {
                leaders: metadata.leaders,
                is_doubted: AtomicBool::new(false),
            });
        Self {
            routes: routes.map(Arc::new),
            ..self.clone()
        }
    }
}
