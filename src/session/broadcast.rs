//! Keeps a broadcast's group down to what its session reads, and deletes it at the end.

use std::{collections::BTreeSet, time::Duration};

use tokio::time::Instant;

use super::machine::Machine;
use crate::{
    groups::patiently,
    kafka::Admin,
    model::{Partition, Reason},
};

const PATIENCE: Duration = Duration::from_secs(3);

pub struct Broadcast<'a> {
    id: String,
    admin: &'a Admin,
    /// No longer read. Their offsets would show as lag for as long as the session lives.
    dropped: BTreeSet<Partition>,
}

impl<'a> Broadcast<'a> {
    pub fn new(id: String, admin: &'a Admin) -> Self {
        let dropped = BTreeSet::new();
        Self { id, admin, dropped }
    }

    pub fn revoked(&mut self, partitions: &[Partition]) {
        self.dropped.extend(partitions.iter().cloned());
    }

    /// The work of deleting stale offsets, once no commit in flight could bring them back.
    /// Deleting one too many is harmless, since the next beat restores it.
    pub fn tidy(&mut self, machine: &Machine) -> Option<impl Future<Output = ()> + use<'a>> {
        self.dropped.retain(|partition| !machine.owns(partition));
        if self.dropped.is_empty() || machine.is_committing() || machine.is_closing() {
            return None;
        }
        let stale = Vec::from_iter(std::mem::take(&mut self.dropped));
        let (admin, id) = (self.admin, self.id.clone());
        Some(async move {
            let delete = |deadline| admin.delete_offsets(&id, stale.clone(), deadline);
            patiently(Instant::now() + PATIENCE * 10, delete).await.ok();
        })
    }

    /// Call it when no commit can be in flight, or that would make the group again.
    pub async fn delete(self) {
        let delete = |deadline| self.admin.delete_group(&self.id, deadline);
        if let Err(problem) = patiently(Instant::now() + PATIENCE, delete).await
            && problem.reason != Reason::GroupNotFound
        {
            tracing::warn!(cause = problem.message, "the group is left to the sweeper");
        }
    }
}
