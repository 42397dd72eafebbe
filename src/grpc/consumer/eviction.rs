//! Ends a session that keeps the room for large records from others, so that none waits for good.

use std::{sync::Arc, time::Duration};

use tokio::{task::AbortHandle, time::sleep};

use super::body::Control;
use crate::{
    memory::{Holder, Obstruction},
    model::Reason,
};

const REVIEW_INTERVAL: Duration = Duration::from_millis(500);
/// For a client that reads nothing.
const UNREAD_TIMEOUT: Duration = Duration::from_secs(10);
/// For one that reads, and may be in a long job.
const UNSETTLED_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Eviction {
    pub holder: Arc<Holder>,
    pub body: Control,
    /// The task that reads the client's commands. A session goes on until that has ended.
    pub commands: AbortHandle,
}

impl Eviction {
    pub async fn when_due(self, session_id: String) {
        let fault = loop {
            match fault(&self.holder.obstruction().await, self.body.unread_for()) {
                Some(fault) => break fault,
                None => sleep(REVIEW_INTERVAL).await,
            }
        };
        let problem = Reason::MemoryBudgetFull.because(format!(
            "the client {fault}, while other sessions waited for the memory of its large records; \
             open again, or raise the instance's --memory-budget"
        ));
        tracing::warn!(session = session_id, cause = problem.message, "evicted");
        self.commands.abort();
        self.body.cut(problem.into());
    }
}

/// A session that holds less than is needed has up to twice as long. So the largest go first, and
/// the others may not have to.
fn fault(obstruction: &Obstruction, unread_for: Duration) -> Option<&'static str> {
    let has_lasted =
        |timeout: Duration| obstruction.duration >= timeout.mul_f64(2.0 - obstruction.share);
    if unread_for >= UNREAD_TIMEOUT && has_lasted(UNREAD_TIMEOUT) {
        Some("did not read its stream")
    } else {
        has_lasted(UNSETTLED_TIMEOUT).then_some("left a record unsettled for minutes")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_that_reads_has_minutes_and_one_that_holds_little_has_longer() {
        for (waited, share, unread, is_evicted) in [
            (9, 1.0, 60, false),
            (10, 1.0, 60, true),
            (10, 0.1, 60, false),
            (20, 0.0, 60, true),
            (299, 1.0, 9, false),
            (300, 1.0, 0, true),
            (300, 0.1, 0, false),
            (600, 0.0, 0, true),
        ] {
            let duration = Duration::from_secs(waited);
            let fault = fault(
                &Obstruction { duration, share },
                Duration::from_secs(unread),
            );
            assert_eq!(fault.is_some(), is_evicted, "{waited} {share} {unread}");
        }
    }
}
