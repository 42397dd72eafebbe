//! Keeps a session within its caller's rights as they change.

use std::time::Instant;

use futures_util::FutureExt;

use super::{Driver, Errand};
use crate::{
    access::{Caller, rights_changed},
    model::Problem,
};

impl Driver<'_> {
    pub(super) fn watch_rights(&mut self) {
        let changed = self.warrant.caller.clone().changed();
        self.errands.push(changed.map(Errand::Judged).boxed());
    }

    /// A pattern takes up what is newly granted. Anything withdrawn drains the session.
    pub(super) fn judged(&mut self, caller: Result<Caller, Problem>) {
        let source = caller.and_then(|caller| {
            self.warrant.caller = caller;
            let source = self.warrant.restrict(self.subscription.source().clone())?;
            let keeps_all = self
                .subscription
                .topics()
                .iter()
                .all(|it| self.warrant.may_read(it));
            keeps_all.then_some(source).ok_or_else(rights_changed)
        });
        match source {
            Ok(source) => {
                self.subscription.replace(source);
                self.attempt(Self::follow_cluster);
                self.watch_rights();
            }
            Err(problem) => self.machine.close(Instant::now(), Err(problem)),
        }
    }
}
