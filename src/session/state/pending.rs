//! A partition's records from when they leave its queue until they are acked or dead-lettered.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use super::ascending::Ascending;
use crate::model::{Record, RetryState};

pub struct Pending {
    /// Kept, since a nack may ask for it again.
    pub record: Record,
    /// When it was first sent, or else taken from the queue.
    pub since: Instant,
    pub attempts: u32,
    /// It was out when a stream broke, and has had no answer since.
    pub is_suspect: bool,
    /// Why it last failed in this session.
    pub reason: Option<Arc<str>>,
    /// Set once it is bound for the dead-letter topic: how often that has failed.
    pub failed_burials: Option<u32>,
    /// How many records were taken before it.
    place: u64,
    room: Room,
    keeps_key: bool,
}

/// Which bound a record counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Room {
    Window,
    Held,
    /// Its partition is going.
    Neither,
}

impl Pending {
    pub fn is_in_window(&self) -> bool {
        self.room == Room::Window
    }

    /// Small records cost more to keep than to send.
    fn weight(&self) -> usize {
        self.record.size() + size_of::<Self>()
    }
}

#[derive(Default)]
pub struct Unsettled {
    records: Ascending<Pending>,
    taken: u64,
    /// Each key that a record has, with the offsets that wait for it, in order.
    keys: HashMap<Box<[u8]>, VecDeque<i64>>,
    /// Held for their key, or in `freed`.
    unsent: BTreeSet<i64>,
    /// They have their key now, and wait for room in the window.
    freed: BTreeSet<i64>,
    /// The weight of the records that are outside the window.
    held_bytes: usize,
    /// What the last owner left.
    inherited: RetryState,
    /// Counts changes to what [`Unsettled::retry_state`] says.
    revision: u64,
}

impl Unsettled {
    pub fn inheriting(inherited: RetryState) -> Self {
        Self {
            inherited,
            ..Self::default()
        }
    }

    pub fn inherited(&self) -> &RetryState {
        &self.inherited
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    pub fn oldest(&self) -> Option<&Pending> {
        self.records.first().map(|(_, pending)| pending)
    }

    pub fn first_unsent(&self) -> Option<i64> {
        self.unsent.first().copied()
    }

    pub fn first_freed(&self) -> Option<&Pending> {
        self.records.get(*self.freed.first()?)
    }

    pub fn get(&self, offset: i64) -> Option<&Pending> {
        self.records.get(offset)
    }

    /// Not for a change to its attempts or to whether it is a suspect.
    pub fn get_mut(&mut self, offset: i64) -> Option<&mut Pending> {
        self.records.get_mut(offset)
    }

    /// For a change that the next commit must carry.
    pub fn mark(&mut self, offset: i64) -> Option<&mut Pending> {
        self.revision += 1;
        self.records.get_mut(offset)
    }

    /// How many records a restart would repeat.
    pub fn ahead(&self) -> u64 {
        let unsent = self.unsent.len() as u64;
        self.oldest().map_or(0, |it| self.taken - it.place - unsent)
    }

    pub fn is_key_taken(&self, record: &Record) -> bool {
        (record.key.as_deref()).is_some_and(|key| self.keys.contains_key(key))
    }

    /// Takes a record that is being sent. With `keeps_key`, its key must be free.
    pub fn admit(&mut self, now: Instant, record: Record, keeps_key: bool) -> &Pending {
        if let Some(key) = record.key.as_deref().filter(|_| keeps_key) {
            self.keys.insert(key.into(), VecDeque::new());
        }
        self.take(now, record, Room::Window, keeps_key)
    }

    /// Moves [`Unsettled::first_freed`] into the window.
    pub fn admit_freed(&mut self, now: Instant) -> Option<&Pending> {
        let offset = self.freed.pop_first()?;
        self.unsent.remove(&offset);
        let pending = self.records.get_mut(offset)?;
        self.held_bytes -= pending.weight();
        (pending.room, pending.since) = (Room::Window, now);
        Some(pending)
    }

    /// Takes a record whose key is taken.
    pub fn hold_for_key(&mut self, now: Instant, record: Record) {
        let offset = record.position.offset;
        if let Some(waiting) = (record.key.as_deref()).and_then(|key| self.keys.get_mut(key)) {
            waiting.push_back(offset);
        }
        self.unsent.insert(offset);
        self.take(now, record.detached(), Room::Held, true);
    }

    /// Takes a record that will never be sent.
    pub fn set_aside(&mut self, now: Instant, record: Record) {
        self.take(now, record, Room::Held, false);
    }

    fn take(&mut self, now: Instant, record: Record, room: Room, keeps_key: bool) -> &Pending {
        let offset = record.position.offset;
        let pending = Pending {
            record,
            since: now,
            attempts: self.inherited.attempts_of(offset),
            is_suspect: self.inherited.was_in_flight_at_disconnect(offset),
            reason: None,
            failed_burials: None,
            place: self.taken,
            room,
            keeps_key,
        };
        self.taken += 1;
        if room == Room::Held {
            self.held_bytes += pending.weight();
        }
        self.records.push(offset, pending)
    }

    /// Its key goes to the next record that waits for it.
    pub fn settle(&mut self, offset: i64) -> Option<Pending> {
        let pending = self.records.remove(offset)?;
        self.records.shrink();
        self.revision += u64::from(pending.is_suspect || pending.attempts > 0);
        if pending.room == Room::Held {
            self.held_bytes -= pending.weight();
        }
        if let Some(key) = pending.record.key.as_deref().filter(|_| pending.keeps_key) {
            match self.keys.get_mut(key).and_then(VecDeque::pop_front) {
                Some(next) => drop(self.freed.insert(next)),
                None => drop(self.keys.remove(key)),
            }
        }
        Some(pending)
    }

    /// Takes every record out of the window, and gives their sizes. They stay unsettled.
    pub fn leave_window(&mut self) -> impl Iterator<Item = usize> {
        let inside = self.records.values_mut().filter(|it| it.is_in_window());
        inside.map(|pending| {
            pending.room = Room::Neither;
            pending.record.size()
        })
    }

    /// What the next owner should know. Nothing from `untaken` on has been taken.
    pub fn retry_state(&self, untaken: i64) -> RetryState {
        let mut retry_state = RetryState::default();
        if self.revision == 0 && self.inherited.is_empty() {
            return retry_state;
        }
        let mut last: Option<&Pending> = None;
        for (offset, pending) in self.records.iter_from(0) {
            let neighbour = last
                .replace(pending)
                .filter(|it| it.place + 1 == pending.place);
            match retry_state.in_flight_at_disconnect.last_mut() {
                _ if !pending.is_suspect => {}
                Some(span) if neighbour.is_some_and(|it| it.is_suspect) => {
                    *span = *span.start()..=offset;
                }
                _ => retry_state.in_flight_at_disconnect.push(offset..=offset),
            }
            match retry_state.attempts.last_mut() {
                _ if pending.attempts == 0 => {}
                Some((span, _)) if neighbour.is_some_and(|it| it.attempts == pending.attempts) => {
                    *span = *span.start()..=offset;
                }
                _ => retry_state
                    .attempts
                    .push((offset..=offset, pending.attempts)),
            }
        }
        retry_state.extend_from(&self.inherited, untaken);
        retry_state.bounded()
    }
}
