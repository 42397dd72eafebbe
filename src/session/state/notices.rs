//! Allows one notice a minute for each reason.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::model::Reason;

const INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct NoticeLimiter(HashMap<Reason, Instant>);

impl NoticeLimiter {
    pub fn allow(&mut self, now: Instant, reason: Reason) -> bool {
        let is_due = (self.0.get(&reason)).is_none_or(|&last| now - last >= INTERVAL);
        if is_due {
            self.0.insert(reason, now);
        }
        is_due
    }
}
