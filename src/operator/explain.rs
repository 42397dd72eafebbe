//! Explains a group's lag: the monitor's verdict, what the partition's owner knows, and what to run next.

use tokio::time::Instant;

use super::{
    Operator,
    messages::{Pending, RecordQuery},
    owners::{FETCH_TIMEOUT, add_stored_reason},
};
use crate::{
    access::{Action::Describe, Caller, Kind},
    lag::{Cause, GroupReport, Incident, Row, Status, Totals},
    model::{Problem, Reason, TopicPartition, text::shell_word},
    session::RecordStage,
};

#[derive(Default)]
pub struct Explanation {
    /// The worst partition, or else the one that is furthest behind.
    pub partition: Option<TopicPartition>,
    pub pending: Option<Pending>,
    /// Each step is a purpose and a shell command.
    pub next_steps: Vec<(&'static str, String)>,
    /// The failures of the peers that did not answer.
    pub problems: Vec<Problem>,
}

impl Operator {
    pub async fn explain(
        &self,
        caller: &Caller,
        id: &str,
        deadline: Instant,
    ) -> Result<(GroupReport, Explanation), Problem> {
        caller.require(Describe, Kind::Group, id)?;
        let listing = self.lag.listing(deadline).await?;
        let reports = (self.lag).read_now(&listing, vec![id.to_owned()], true, deadline);
        let report = reports.await.pop();
        let report = report.ok_or_else(|| Reason::Internal.because("the group has no report"))?;
        let lag = report.outcome.as_ref().map_err(Problem::clone)?;
        let totals = Totals::of_rows(lag, |row| {
            caller.may(Describe, Kind::Topic, &row.reading.partition.topic)
        });
        let mut found = Explanation::default();
        let Some(row) = most_urgent(&totals) else {
            return Ok((report, found));
        };
        let query = RecordQuery {
            group: id.to_owned(),
            partition: row.reading.partition.with_id(None),
            offset: None,
            logged: None,
            skip_reason: None,
        };
        match self.ask_owner(caller, &query, deadline).await? {
            Ok(answer) => found.pending = answer.ok().map(|pending| *pending),
            Err(peers) => found.problems = peers,
        }
        if let Some(pending) = found
            .pending
            .as_mut()
            .filter(|pending| pending.attempts > 0)
        {
            self.find_stored_reason(caller, pending, deadline).await;
        }
        found.next_steps =
            next_steps(&report, &totals, row, found.pending.as_ref()).unwrap_or_default();
        found.partition = Some(query.partition.name);
        Ok((report, found))
    }

    /// The explanation leaves out a reason that cannot be read in time.
    async fn find_stored_reason(&self, caller: &Caller, pending: &mut Pending, deadline: Instant) {
        let (query, offset) = (&pending.query, pending.offset);
        let deadline = deadline.min(Instant::now() + FETCH_TIMEOUT);
        let found = tokio::join!(
            self.readers
                .first_record(&query.partition.name, offset, deadline),
            self.groups.snapshot(&query.group, deadline)
        );
        if let (Ok(Some(record)), Ok(snapshot)) = found
            && record.position.offset == offset
        {
            add_stored_reason(pending, caller, &record, &snapshot.commits);
        }
    }
}

fn most_urgent<'a>(totals: &Totals<'a>) -> Option<&'a Row> {
    let rows = totals.rows.iter().copied().rev();
    let behind = rows.filter(|row| !row.is_ignored && row.unread() > Some(0));
    let worst = totals.worst().map(|(row, _)| row);
    worst.or_else(|| behind.max_by_key(|row| (row.stuck_seconds, row.unread())))
}

/// Returns `None` for a partition that is fine, and for a group whose id cannot stand in a command.
fn next_steps(
    report: &GroupReport,
    totals: &Totals,
    row: &Row,
    pending: Option<&Pending>,
) -> Option<Vec<(&'static str, String)>> {
    use Cause::*;
    let cause = row.last_known.diagnosis.map(|diagnosis| diagnosis.cause);
    let is_fine = row.status == Status::Ok && cause.is_none();
    let group = shell_word(&report.id).filter(|_| !is_fine)?;
    // An id that looks like a flag is passed as the value of one.
    let group = if group.starts_with('-') {
        format!("--group={group}")
    } else {
        group
    };
    let TopicPartition { topic, index } = &row.reading.partition;
    let partition = format!("--topic={topic} --partition={index}");
    let session = pending.and_then(|pending| pending.owner.as_ref());
    let offset = (pending.map(|pending| pending.offset)).or(row.reading.committed);
    let mut steps = Vec::new();
    let mut add = |purpose, command| steps.push((purpose, command));
    match cause {
        Some(Paused) => add("End the pause", format!("topicwire groups resume {group}")),
        Some(Rewind) => add(
            "Undo the reset, once the group is stopped",
            format!("topicwire groups undo {group}"),
        ),
        Some(HangingTransaction | UnreadTopic | RebalanceLoop | DeadLetters) => {
            if let Some(incident) = Incident::of(&report.id, totals, report.rule.severity) {
                add("Look closer", incident.command);
            }
        }
        _ => {}
    }
    let can_be_skipped = !matches!(
        cause,
        Some(HangingTransaction | DeadLetters | Retention | TooSlow | CircuitOpen)
    );
    if let Some(offset) = offset.filter(|_| can_be_skipped) {
        add(
            "Read the record",
            format!("topicwire consume {partition} --from={offset} --limit=1 --format=json"),
        );
        let skip = format!("topicwire groups skip {group} {partition} --offset={offset}");
        match session {
            Some(session) if session.dead_letter_topic.is_some() => {
                add("Dead-letter it", format!("{skip} --dead-letter"))
            }
            Some(_) => add("Skip it", skip),
            None if report.outcome.as_ref().ok()?.member_count == 0 => add("Skip it", skip),
            None => add("Skip it, once the group is stopped", skip),
        }
    }
    if let Some(session) = session {
        if pending.is_some_and(|pending| pending.stage == RecordStage::InFlight) {
            add(
                "Move its partitions",
                format!("topicwire sessions end {}", session.id),
            );
        }
        if row.reading.pause.is_none() {
            add(
                "Pause the group",
                format!("topicwire groups pause {group} --for=1h"),
            );
        }
    }
    steps.retain(|(_, command)| !command.is_empty());
    Some(steps)
}
