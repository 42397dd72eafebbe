//! Writes a session's events into the journal.

use super::{Asked, ClientSession, Job};
use crate::{
    chaos::{
        breaker::Attempt,
        client::WINDOW,
        journal::{Assignment, Content, Delivery, Ending, Journal, Kind, Log, Notice, Role, now},
        run::port_of,
    },
    support::{
        Event,
        v1::{
            self,
            consumed_record::{Key, Value},
        },
    },
};

impl ClientSession<'_> {
    pub(super) fn on_event(&mut self, event: Event) -> Option<Ending> {
        let mut state = self.state.lock().unwrap();
        let mut journal = self.journal.lock();
        match event {
            Event::Opened(opened) => self.opened = opened,
            Event::Assigned(assigned) => {
                state.is_ready = !self.is_closing;
                for start in assigned.partitions {
                    let log = Log {
                        topic: start.topic.as_str().into(),
                        topic_id: start.topic_id.as_str().into(),
                        partition: start.partition(),
                    };
                    assert_eq!(
                        self.begin_assignment(&mut journal, log, start.offset(), false),
                        None
                    );
                }
            }
            Event::Batch(batch) => {
                state.received += batch.records.len();
                self.receive(&mut journal, batch);
                let is_fatal = self.jobs.iter().any(|job| job.kind == Kind::Killer);
                return (is_fatal && self.role.is_worker()).then_some(Ending::Killed);
            }
            Event::Committed(committed) => {
                for offset in committed.offsets {
                    let heard = (offset.offset(), now());
                    journal.assignments[self.assignments[&(offset.topic, offset.partition)]]
                        .committed
                        .push(heard);
                }
            }
            Event::Revoking(revoking) => {
                for revoked in revoking.partitions {
                    journal.assignments[self.assignments[&(revoked.topic, revoked.partition)]]
                        .revoking = Some(now());
                }
            }
            Event::Revoked(revoked) => {
                let ending = match (revoked.lost, &self.requests) {
                    (true, _) => Ending::Lost,
                    (false, None) => Ending::HalfClosed,
                    (false, Some(_)) => Ending::Clean,
                };
                for revoked in revoked.partitions {
                    let partition = (revoked.topic, revoked.partition);
                    self.paused.remove(&partition);
                    let assignment = self.assignments.remove(&partition).unwrap();
                    self.end_assignment(&mut journal, assignment, ending);
                }
            }
            Event::Notice(notice) if self.role.is_worker() => {
                let reason = notice.problem.unwrap().reason;
                if reason == "CIRCUIT_OPENED" {
                    self.opening = Some(journal.openings.len());
                    journal.openings.push(now());
                } else if reason == "CIRCUIT_CLOSED" {
                    self.opening = None;
                } else if reason == "RECORD_SKIPPED" {
                    let assignment = self.assignments[&(notice.topic.clone(), notice.partition)];
                    let deliveries = &mut journal.assignments[assignment].deliveries;
                    let is_it = |job: &Job| {
                        job.assignment == assignment
                            && Some(deliveries[job.delivery].offset) == notice.offset
                    };
                    if let Some(at) = self.jobs.iter().position(is_it) {
                        let job = self.jobs.remove(at);
                        self.stale.push(job.id);
                        if self.role == Role::OrderedWorker {
                            // It is given up like a record that the client releases.
                            deliveries[job.delivery].is_dropped = true;
                            self.end_round(&mut journal, &job);
                        } else {
                            // It is settled as if by an ack whose Reply has yet to come.
                            deliveries[job.delivery].acked = Some(now());
                        }
                    }
                }
                journal.notices.push(Notice {
                    reason,
                    topic: notice.topic,
                    partition: notice.partition,
                    offset: notice.offset,
                    at: now(),
                });
            }
            Event::Reply(reply) => self.replied(&mut journal, reply),
            _ => {}
        }
        state.is_circuit_open = self.opening.is_some();
        state.owns = self.assignments.len();
        None
    }

    /// Returns the assignment that the partition had.
    fn begin_assignment(
        &mut self,
        journal: &mut Journal,
        log: Log,
        start: i64,
        began_with_seek: bool,
    ) -> Option<usize> {
        let partition = (log.topic.to_string(), Some(log.partition));
        journal.assignments.push(Assignment {
            role: self.role,
            client: self.client,
            session: self.opened.session_id.as_str().into(),
            instance: port_of(&self.opened.replica, '-'),
            log,
            start,
            began: now(),
            began_with_seek,
            deliveries: Vec::new(),
            committed: Vec::new(),
            commit_commands: Vec::new(),
            revoking: None,
            end: (Ending::Broken, i64::MAX),
        });
        self.assignments
            .insert(partition, journal.assignments.len() - 1)
    }

    fn end_assignment(&mut self, journal: &mut Journal, assignment: usize, ending: Ending) {
        journal.assignments[assignment].end = (ending, now());
        // Their answers must move nothing, so the journal has none.
        let void = self.jobs.extract_if(.., |job| job.assignment == assignment);
        self.stale.extend(void.map(|job| job.id));
    }

    fn receive(&mut self, journal: &mut Journal, batch: v1::Batch) {
        let assignment = self.assignments[&(batch.topic, batch.partition)];
        let is_manual = self.role.is_worker() || self.open.ack_mode() == v1::AckMode::Manual;
        let is_alone = batch.isolated && batch.records.len() == 1;
        for record in batch.records {
            let id = record.id;
            let offset = record.offset();
            let retries = record.retries;
            let content = content(record);
            let deliveries = &mut journal.assignments[assignment].deliveries;
            let kind = content.headers[0].0.parse().unwrap();
            let delivery = deliveries.len();
            self.last_id = id;
            self.jobs.extend(is_manual.then_some(Job {
                id,
                kind,
                round: batch.round,
                assignment,
                delivery,
            }));
            deliveries.push(Delivery {
                offset,
                digest: content.digest(),
                at: now(),
                acked: None,
                is_ack_confirmed: false,
                is_nacked: false,
                is_dropped: false,
                attempt: Attempt {
                    retries,
                    is_alone,
                    probe_of: self.opening,
                    ..Attempt::default()
                },
            });
        }
        if self.role == Role::OrderedWorker {
            self.enter_round(journal, assignment, batch.round);
        }
        // A Seek frees its partition's part of the window before its Reply.
        let in_window = (self.jobs.iter()).filter(|job| Some(job.assignment) != self.seeking);
        let (revoking, staying): (Vec<_>, Vec<_>) = in_window
            .map(|job| job.assignment)
            .partition(|&assignment| journal.assignments[assignment].revoking.is_some());
        journal.max_in_flight = journal.max_in_flight.max(staying.len());
        if revoking.len() + staying.len() > WINDOW as usize {
            journal
                .window_reuses
                .extend(revoking.first().map(|&assignment| (assignment, now())));
        }
    }

    fn replied(&mut self, journal: &mut Journal, reply: v1::Reply) {
        let refusal = reply.problem.map(|problem| problem.reason);
        let is_flowing =
            |assignment: &Assignment| assignment.revoking.is_none() && assignment.end.1 == i64::MAX;
        match self.asked.remove(&reply.command_id) {
            None => {}
            Some(Asked::Ack(jobs)) => {
                assert_eq!(refusal, None);
                for job in jobs {
                    let assignment = &mut journal.assignments[job.assignment];
                    assignment.deliveries[job.delivery].is_ack_confirmed = is_flowing(assignment);
                }
            }
            Some(Asked::Nack(jobs)) => {
                assert_eq!(refusal, None);
                for job in jobs
                    .iter()
                    .filter(|job| !reply.ignored_ids.contains(&job.id))
                {
                    let delivery =
                        &mut journal.assignments[job.assignment].deliveries[job.delivery];
                    delivery.attempt.excused_in = self.opening;
                }
            }
            Some(Asked::Commit { assignments, sent }) => {
                for assignment in assignments
                    .into_iter()
                    .filter(|&assignment| refusal.is_none() && self.seeking != Some(assignment))
                {
                    let assignment = &mut journal.assignments[assignment];
                    let command = is_flowing(assignment).then(|| (sent, now()));
                    assignment.commit_commands.extend(command);
                }
            }
            Some(Asked::Seek { assignment, seek }) => {
                self.seeking = None;
                let seek = &mut journal.seeks[seek];
                seek.ended = now();
                let log = seek.log.clone();
                let offset = seek.offset;
                let has_moved = refusal
                    .is_none_or(|reason| ["COMMIT_FAILED", "PARTITIONS_LOST"].contains(&&*reason));
                let old = &mut journal.assignments[assignment];
                if has_moved && old.end.1 == i64::MAX {
                    let revoking = old.revoking;
                    self.end_assignment(journal, assignment, Ending::Sought);
                    self.begin_assignment(journal, log, offset, true);
                    journal.assignments.last_mut().unwrap().revoking = revoking;
                }
            }
        }
    }
}

fn content(record: v1::ConsumedRecord) -> Content {
    let header = |header: v1::Header| match header.value {
        Some(v1::header::Value::ValueBytes(bytes)) => (header.key, Some(bytes.into())),
        _ => (header.key, None),
    };
    Content {
        timestamp: record.timestamp_ms(),
        key: match record.key {
            Some(Key::KeyBytes(bytes)) => Some(bytes.into()),
            _ => None,
        },
        value: match record.value {
            Some(Value::ValueBytes(bytes)) => Some(bytes.into()),
            _ => None,
        },
        headers: record.headers.into_iter().map(header).collect(),
    }
}
