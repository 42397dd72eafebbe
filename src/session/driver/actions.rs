//! Performs the state machine's actions, and hands it the results of those that ask Kafka.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, future::OptionFuture};
use tokio::time::sleep;

use super::{Completion, Driver};
use crate::{
    access::rights_changed,
    groups::sources_in_outage,
    model::{Problem, TopicIdPartition},
    session::{
        api::{Event, Seek},
        offsets::{Recalled, delay_notice},
        state::Action,
    },
};

const LOOKUP_RETRY_DELAY: Duration = Duration::from_millis(500);
const OUTAGE_LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

impl Driver<'_> {
    /// Returns the session's outcome, once it has one.
    pub(super) fn perform(&mut self, now: Instant, action: Action) -> Option<Result<(), Problem>> {
        let services = &*self.context.services;
        match action {
            Action::Deliver(batch) => {
                batch.trace(&self.spec.kind, &self.fetcher.client_id);
                self.outbox.push(Event::Batch(batch));
            }
            Action::Assigned(starts, confirm_id) => {
                for start in &starts {
                    self.subscription.on_assigned(&start.partition.name);
                }
                self.has_assignment = true;
                self.send_assignment_change(Event::Assigned(starts, confirm_id));
            }
            Action::Revoked { partitions, lost } => {
                if let Some(group) = &mut self.group {
                    group.on_revoked(&partitions);
                }
                self.send_assignment_change(Event::Revoked { partitions, lost });
            }
            Action::Notify(notice) => {
                notice.log();
                self.outbox.push(Event::Notice(notice));
            }
            Action::Send(event @ Event::Shared(_)) => {
                self.has_assignment = true;
                self.send_assignment_change(event);
            }
            Action::Send(event) => {
                if let Event::Committed(offsets) = &event {
                    self.note_mark(|topic| {
                        offsets
                            .iter()
                            .any(|(partition, _)| partition.topic == *topic)
                    });
                    self.check_filter_after_commit();
                } else if event == Event::CaughtUp {
                    // A client that has caught up must find itself ready.
                    self.report_readiness();
                }
                self.outbox.push(event);
            }
            Action::Fetch(partition, start) => self.fetcher.request(partition, start),
            Action::ResolveStartOffsets(request, target) => {
                let reappeared = |id: &TopicIdPartition| {
                    Some((id.name.clone(), self.subscription.reappeared(&id.name)?))
                };
                let recalled = Recalled {
                    reappeared: target.iter().filter_map(reappeared).collect(),
                    retry_topics: self.subscription.retry_topics(),
                    ..Recalled::of(&self.session, &target)
                };
                let resolver = self.resolver.clone();
                let joins = self.spec.kind.joins();
                // A commit of this session's that is under way may be for these very partitions.
                let earlier =
                    (self.writer.transactions.as_ref()).map(|transactions| transactions.wait());
                self.spawn(async move {
                    OptionFuture::from(earlier).await;
                    let resolved = resolver.resolve(&target, &recalled).await;
                    // A group's offsets go with their topic, which the watcher may not know yet.
                    let mut starts = resolved.iter().flat_map(|resolved| &resolved.starts);
                    if joins && starts.any(|start| !start.is_committed) {
                        services.watcher.fresh().await.ok();
                    }
                    Completion::StartOffsets(request, target, resolved)
                });
            }
            Action::FindLogStartOffset(epoch, partition) => {
                let resolver = self.resolver.clone();
                self.spawn(async move {
                    // A recreated topic looks the same from here, and is handled as that.
                    services.watcher.fresh().await.ok();
                    let offset = resolver.log_start_offset(partition).await;
                    if offset.is_none() {
                        sleep(LOOKUP_RETRY_DELAY).await;
                    }
                    Completion::LogStartOffset(epoch, offset)
                });
            }
            Action::CheckChosenStarts(id, chosen) => {
                if self.spec.kind.resumes_from_commits() {
                    let offsets = chosen.iter().map(|(id, &offset)| (id.name.clone(), offset));
                    self.permissions
                        .caller
                        .audit(&Seek::Offsets(offsets.collect()));
                }
                let resolver = self.resolver.clone();
                self.spawn(async move {
                    Completion::ChosenStarts(id, resolver.check_chosen(chosen).await)
                });
            }
            Action::FindGroupOutages => {
                let group = self.spec.kind.group_id()?.to_owned();
                self.spawn(async move {
                    let deadline = (now + OUTAGE_LOOKUP_TIMEOUT).into();
                    let commits = services.admin.committed_so_far(&group, deadline).await;
                    Completion::GroupOutages(commits.ok().map(sources_in_outage))
                });
            }
            Action::Commit(commits) => match &mut self.group {
                Some(group) => group.commit(now, commits, &mut self.session),
                None => self.session.on_commit_result(now, Ok(())),
            },
            Action::Forward(to, records) => {
                let write = self
                    .writer
                    .forward((&self.spec, &self.subscription), to, &records);
                self.spawn(async move { Completion::Forwarded(to, records, write.await) });
            }
            Action::Produce(outputs) => self.spawn(
                self.writer
                    .clone()
                    .produce(outputs)
                    .map(Completion::Produced),
            ),
            Action::AbortTransaction => self.writer.transactions.as_ref()?.abort(),
            Action::Queue(request) => self.queue.as_mut()?.perform(now, request),
            Action::End(outcome) => return Some(outcome),
        }
        None
    }

    /// Updates ListSessions first, so that it never lags behind what a client has seen.
    fn send_assignment_change(&self, event: Event) {
        self.context.summary.lock().partitions = self.session.owned().cloned().collect();
        self.outbox.push(event);
    }

    pub(super) fn on_completion(&mut self, completion: Completion) {
        // The result may be for a topic that has since been replaced.
        if self.view.has_changed().unwrap_or(false) {
            self.on_cluster_changed();
        }
        let now = Instant::now();
        let session = &mut self.session;
        match completion {
            Completion::StartOffsets(_, _, Err(problem)) => session.close(now, Err(problem)),
            Completion::StartOffsets(request, target, Ok(resolved)) => {
                self.add_retry_topics(resolved.retry_topics);
                let session = &mut self.session;
                let is_partial = resolved.starts.len() < target.len();
                let first = (resolved.starts.iter())
                    .filter(|start| !start.is_committed && self.spec.kind.joins());
                (self.topics_without_commit)
                    .extend(first.map(|start| start.partition.name.topic.clone()));
                session.on_start_offsets(now, request, resolved.starts);
                let delayed = target
                    .iter()
                    .find(|id| is_partial && session.is_resolving(id));
                let notice =
                    delayed.map(|id| delay_notice(&id.name, resolved.waits_for_transaction));
                let reason = notice.as_ref().map(|notice| notice.problem.reason);
                if std::mem::replace(&mut self.last_delay_reason, reason) != reason {
                    session.actions.notify_all(notice);
                }
            }
            Completion::LogStartOffset(epoch, offset) => {
                session.on_log_start_offset(now, epoch, offset)
            }
            Completion::Forwarded(to, records, outcomes) => {
                let names = (&self.spec, &*self.fetcher.client_id);
                (self.dead_letter_log).on_forwarded(now, names, to, &records, &outcomes);
                self.writer
                    .keep_only(session.on_forwarded(now, to, outcomes));
                self.create_if_missing(now, to);
            }
            Completion::Produced(outcomes) => self
                .writer
                .keep_only(session.on_outputs_written(now, outcomes)),
            Completion::SeekOffsets {
                command_id,
                targets,
                offsets,
                resume,
            } => {
                self.inbox.lookup = None;
                match offsets {
                    Ok(offsets) => session.seek(now, command_id, &targets, &offsets, resume),
                    Err(problem) => session.actions.reply(command_id, Err(problem)),
                }
            }
            Completion::EndOffsets {
                command_id,
                until_settled,
                ends,
            } => {
                self.inbox.lookup = None;
                session.catch_up(command_id, until_settled, ends);
            }
            Completion::ChosenStarts(id, Ok(starts)) => session.on_chosen_starts(now, id, starts),
            Completion::ChosenStarts(_, Err(problem)) => session.close(now, Err(problem)),
            Completion::SourceChecked(command_id, source) => {
                self.finish_resubscribe(command_id, source)
            }
            Completion::OwnTopicsChecked(findings) => self.on_own_topics_checked(now, findings),
            Completion::TopicCreationEnded => {}
            Completion::GroupOutages(marked) => session.on_group_outages(now, marked),
            Completion::Schema(query, lookup) => self.on_schema(query, lookup),
            Completion::FilterChecked(Ok(topics)) => self.topics_without_commit.extend(topics),
            Completion::FilterChecked(Err(problem)) => session.close_without_commit(now, problem),
            Completion::Group(result) => {
                self.with_group(|group, input| group.on_result(input, result));
            }
            Completion::Queue(result) => {
                let outcome =
                    (self.queue.as_mut()).map(|queue| queue.on_result(now, result, session));
                self.close_on_error(outcome);
            }
            Completion::RightsChanged(caller) => {
                match caller.and_then(|caller| self.permissions.update(caller, &self.subscription))
                {
                    Ok(_) if !session.set_readable(self.permissions.readable()) => {
                        session.close(now, Err(rights_changed()));
                    }
                    Ok(source) => {
                        self.subscription.replace(source);
                        self.on_cluster_changed();
                        self.watch_rights();
                    }
                    Err(problem) => session.close(now, Err(problem)),
                }
            }
        }
    }
}
