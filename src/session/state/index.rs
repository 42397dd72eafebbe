//! The records that are out with the client, by id, and how full the window is.

use std::time::Instant;

use super::{Tenure, ascending::Ascending};
use crate::model::{Problem, Reason};

#[derive(Clone, Copy)]
pub struct Sent {
    pub tenure: Tenure,
    pub offset: i64,
    pub at: Instant,
    /// How many bytes the session had sent before it.
    sent_before: u64,
}

#[derive(Default)]
pub struct Ledger {
    /// Holds only what the client can still answer, so the window bounds it.
    out: Ascending<Sent>,
    last_id: u64,
    sent_bytes: u64,
    /// Records that are out, nacked, or on their way from a nack to the dead-letter topic.
    pub window_records: usize,
    pub window_bytes: usize,
    /// The last id of a suspect.
    pub on_trial: u64,
    /// An unanswered record was forgotten, and the client may still be at work on it.
    has_strays: bool,
    /// Ids up to here have been given by [`Ledger::next_straggler`].
    straggled: i64,
}

impl Ledger {
    pub fn last_id(&self) -> u64 {
        self.last_id
    }

    pub fn oldest(&self) -> Option<&Sent> {
        self.out.first().map(|(_, sent)| sent)
    }

    /// Whether a suspect is out, which nothing may join.
    pub fn is_trying(&self) -> bool {
        self.out.get(self.on_trial as i64).is_some()
    }

    pub fn has_strays(&self) -> bool {
        self.has_strays
    }

    pub fn out_through(&self, id: u64) -> impl Iterator<Item = &Sent> {
        self.out
            .iter_from(0)
            .take_while(move |it| it.0 as u64 <= id)
            .map(|(_, sent)| sent)
    }

    pub fn occupy(&mut self, bytes: usize) {
        self.window_records += 1;
        self.window_bytes += bytes;
    }

    pub fn vacate(&mut self, bytes: usize) {
        self.window_records -= 1;
        self.window_bytes -= bytes;
    }

    /// Returns the delivery's id.
    pub fn enter(&mut self, at: Instant, tenure: Tenure, offset: i64, bytes: usize) -> u64 {
        let sent_before = self.sent_bytes;
        self.sent_bytes += bytes as u64;
        self.last_id += 1;
        let sent = Sent {
            tenure,
            offset,
            at,
            sent_before,
        };
        self.out.push(self.last_id as i64, sent);
        self.last_id
    }

    /// One id that was never sent refuses its whole `command`.
    pub fn check_sent(
        &self,
        command: &str,
        mut ids: impl Iterator<Item = u64>,
    ) -> Result<(), Problem> {
        let last = self.last_id;
        ids.find(|&id| id == 0 || id > last).map_or(Ok(()), |id| {
            Err(Reason::UnknownId.because(format!(
                "id {id} was never sent, so nothing in this {command} counts; ids count up from \
                 1, are not offsets, and have reached {last}"
            )))
        })
    }

    pub fn take(&mut self, id: u64) -> Option<Sent> {
        self.out.remove(id as i64)
    }

    /// Takes the oldest record, if its id is at most `id`.
    pub fn take_through(&mut self, id: u64) -> Option<Sent> {
        let (oldest, _) = self.out.first().filter(|it| it.0 as u64 <= id)?;
        self.out.remove(oldest)
    }

    /// Gives, once, each record that is still out when `bytes` more have been sent.
    pub fn next_straggler(&mut self, bytes: usize) -> Option<Sent> {
        let next = self.out.iter_from(self.straggled + 1).next();
        let (id, &sent) = next.filter(|(_, it)| self.sent_bytes - it.sent_before > bytes as u64)?;
        self.straggled = id;
        Some(sent)
    }

    /// After this, answers for these partitions move nothing.
    pub fn forget(&mut self, is_gone: impl Fn(Tenure) -> bool) {
        let before = self.out.len();
        self.out.retain(|sent| !is_gone(sent.tenure));
        self.has_strays |= self.out.len() < before;
    }
}
