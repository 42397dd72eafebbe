//! Tells a client whether its session is ready, for its service's readiness probe.

use super::Driver;
use crate::session::api::{Event, Readiness};

impl Driver<'_> {
    pub(super) fn report_readiness(&mut self) {
        if !self.spec.reports_readiness {
            return;
        }
        // A client that moves to another instance goes on with its work.
        let is_ending = self.session.is_closing() && !self.moving.is_under_way();
        let readiness = if self.outage.is_some() || is_ending || !self.has_assignment {
            Readiness::NotReady(self.outage.clone())
        } else {
            (self.session).readiness_of_partitions(self.readiness == Readiness::Ready)
        };
        if readiness != self.readiness {
            self.readiness = readiness.clone();
            self.outbox.push(Event::Readiness(readiness));
        }
    }
}
