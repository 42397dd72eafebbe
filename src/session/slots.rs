//! Bounds the number of sessions, on the replica and for each caller.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use crate::{
    access::Caller,
    model::{Problem, Reason},
    sync::lock,
};

#[derive(Default)]
struct Tally {
    total: usize,
    by_caller: HashMap<String, usize>,
}

#[derive(Clone)]
pub struct Slots {
    most: usize,
    tally: Arc<Mutex<Tally>>,
}

/// One session's place, until it is dropped.
pub struct Slot {
    caller: String,
    tally: Arc<Mutex<Tally>>,
}

impl Slots {
    pub fn new(most: usize) -> Self {
        let tally = Arc::default();
        Self { most, tally }
    }

    pub fn take(&self, caller: &Caller) -> Result<Slot, Problem> {
        let full = |who, most| {
            Reason::TooManySessions.because(format!("{who} has its limit of {most} sessions"))
        };
        let (mut tally, name) = (lock(&self.tally), caller.name());
        let held = tally.by_caller.get(name).copied().unwrap_or_default();
        if let Some(most) = caller.most_sessions().filter(|&most| held >= most) {
            return Err(caller.refuse(full(name, most)));
        } else if tally.total >= self.most {
            return Err(full("this replica", self.most));
        }
        tally.total += 1;
        tally.by_caller.insert(name.to_owned(), held + 1);
        Ok(Slot {
            caller: name.to_owned(),
            tally: self.tally.clone(),
        })
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut tally = lock(&self.tally);
        tally.total -= 1;
        if let Some((caller, held @ 2..)) = tally.by_caller.remove_entry(&self.caller) {
            tally.by_caller.insert(caller, held - 1);
        }
    }
}
