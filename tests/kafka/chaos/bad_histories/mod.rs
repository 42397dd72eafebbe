//! Each check passes a good journal, and rejects the bad ones that are its own.

mod failures;

use super::{
    breaker::Attempt,
    causes::Interruption,
    checks::CHECKS,
    cut_off::CutOff,
    faults::{BrokerFault, ClientFault, Fault, InstanceFault, LimitFault, LinkFault},
    journal::*,
    movers::Handling,
    repeats::{Cause, repeats},
    unclean::{Elections, Heard},
};

/// When the second worker takes over, long after the first has ended.
const LATER: Millis = 50_000;

fn log() -> Log {
    Log {
        topic: "orders".into(),
        topic_id: "id".into(),
        partition: 0,
    }
}

/// It acks each offset as it comes, at `began` plus the offset. Client 0 is on instance 0, and any
/// that begins later is client 1 on instance 1.
fn assignment(role: Role, began: Millis, offsets: &[i64]) -> Assignment {
    let delivery = |&offset: &i64| Delivery {
        offset,
        digest: offset as u64,
        at: began + offset,
        acked: Some(began + offset),
        is_ack_confirmed: true,
        is_nacked: false,
        is_dropped: false,
        attempt: Attempt::default(),
    };
    Assignment {
        role,
        client: usize::from(began > 100),
        session: began.to_string().into(),
        instance: u16::from(began > 100),
        log: log(),
        start: offsets[0],
        began,
        began_with_seek: false,
        deliveries: offsets.iter().map(delivery).collect(),
        committed: Vec::new(),
        commit_commands: Vec::new(),
        revoking: None,
        end: (Ending::Clean, began + 50),
    }
}

fn stored(offset: i64, at: Millis) -> Stored {
    Stored {
        topic_id: "id".into(),
        partition: 0,
        offset,
        at,
    }
}

/// One worker takes 0 to 2 and hands over. The next takes 3, and passes 4 to 7 for good reasons.
/// Offsets 0 and 2 have one key.
fn good() -> Journal {
    use Kind::*;
    let kinds = [
        Healthy, Healthy, Healthy, Healthy, Expired, Oversize, Aborted, Deleted,
    ];
    let written = |(offset, kind): (i64, _)| {
        let key = [0, 2].contains(&offset).then(|| "key".into());
        (
            offset,
            Written {
                kind,
                key,
                digest: offset as u64,
                at: 0,
            },
        )
    };
    let notice = |reason: &str, offset| Notice {
        reason: reason.into(),
        topic: "orders".into(),
        partition: Some(0),
        offset,
        at: LATER + 10,
    };
    let mut first = assignment(Role::KeyedWorker, 100, &[0, 1, 2]);
    first.committed = vec![(3, 121)];
    first.commit_commands = vec![(110, 121)];
    Journal {
        written: [(log(), (0..).zip(kinds).map(written).collect())].into(),
        assignments: vec![
            first,
            assignment(Role::Worker, LATER, &[3]),
            assignment(Role::Broadcast, 100, &[1, 2, 3, 5]),
            assignment(Role::AutoWorker, 100, &[0, 1]),
            assignment(Role::AutoWorker, 200, &[2, 3]),
        ],
        stored: vec![stored(3, 120), stored(8, LATER + 30)],
        dead_letters: [(
            (log(), 5),
            DeadLetter {
                digest: 5,
                times: vec![LATER + 20],
            },
        )]
        .into(),
        notices: vec![
            notice("RECORDS_EXPIRED", Some(5)),
            notice("RECORD_TOO_LARGE", Some(5)),
            notice("TOPIC_RECREATED", None),
        ],
        elections: elections(),
        topics: [("new".into(), 1)].into(),
        deleted: [("id".into(), 2 * LATER)].into(),
        watches: [(0, [("new".into(), 1)].into())].into(),
        reported_deleted: [("id".into(), 2 * LATER + 1)].into(),
        ..Journal::default()
    }
}

/// Record 11 is read, and then loses its offset to record 12.
fn elections() -> Elections {
    let heard = vec![
        Heard::Record((0, 10)),
        Heard::Record((1, 11)),
        Heard::Truncation(1),
        Heard::Record((1, 12)),
    ];
    Elections {
        log: vec![(0, 10), (1, 12)],
        cuts: vec![1],
        member: heard.clone(),
        groupless: heard,
    }
}

fn failed(journal: &Journal) -> Vec<&'static str> {
    let failed = CHECKS
        .iter()
        .filter(|(_, check)| !check(journal).is_empty());
    failed.map(|(name, _)| *name).collect()
}

/// The first worker's commit stays at 1, and the second begins there.
fn repeating(journal: &mut Journal) {
    journal.stored[0].offset = 1;
    journal.assignments[0].committed = vec![(1, 121)];
    journal.assignments[0].commit_commands = Vec::new();
    journal.assignments[1] = assignment(Role::Worker, LATER, &[1, 2, 3]);
}

/// The same, where the first worker ended so, and its last two acks were never confirmed.
fn repeating_after(journal: &mut Journal, ending: Ending) {
    repeating(journal);
    journal.assignments[0].end.0 = ending;
    journal.assignments[0].deliveries[1..]
        .iter_mut()
        .for_each(|delivery| delivery.is_ack_confirmed = false);
}

/// The second worker nacks offset 3, and gets it again from the retry topic.
fn retrying(journal: &mut Journal) {
    let retries = Log {
        topic: "retries".into(),
        topic_id: "other".into(),
        partition: 0,
    };
    let mut again = assignment(Role::Worker, LATER + 15, &[0]);
    again.log = retries.clone();
    again.deliveries[0].digest = 3;
    journal.assignments.push(again);
    nack(&mut journal.assignments[1].deliveries[0]);
    let written = journal.written[&log()][&3].clone();
    journal
        .written
        .insert(retries.clone(), [(0, written)].into());
    journal.retry_topic = Some(retries.topic.clone());
    let retry = Retry {
        log: retries,
        offset: 0,
        attempts: 1,
        at: LATER + 5,
        due: LATER + 15,
    };
    journal.retries.insert((log(), 3), vec![retry]);
}

fn the_retry(journal: &mut Journal) -> &mut Retry {
    retrying(journal);
    &mut journal.retries.get_mut(&(log(), 3)).unwrap()[0]
}

fn nack(delivery: &mut Delivery) {
    delivery.acked = None;
    delivery.is_nacked = true;
}

/// While the first worker was at work.
fn fire(journal: &mut Journal, fault: Fault, target: Target) {
    journal.fired.push(Fired {
        fault,
        target,
        from: 0,
        to: 140,
        took_effect: true,
    });
}

fn seek(journal: &mut Journal, offset: i64) {
    journal.seeks.push(Seek {
        log: log(),
        offset,
        sent: 125,
        ended: 135,
    });
}

/// From the start until after the second worker has ended.
fn limit(journal: &mut Journal, limit: LimitFault) {
    fire(journal, Fault::Limit(limit), Target::Nobody);
    journal.fired[0].to = LATER + 100;
}

/// Offset 2 was written to the new leader. It is delivered at 102, and committed at 121.
fn cut_off(journal: &mut Journal, until: Millis) {
    fire(journal, Fault::LeaderCutOff, Target::Brokers);
    let written = vec![(log(), 2)];
    journal.cut_offs.push(CutOff { written, until });
}

/// The group that takes over gets each offset at its time, and acks it a millisecond later.
fn moving(journal: &mut Journal, deliveries: &[(i64, Millis)]) {
    journal.moves.topic = log().topic;
    for &(offset, at) in deliveries {
        let all = journal.moves.deliveries.entry((0, offset)).or_default();
        let acked = Some(at + 1);
        all.push(Handling { at, acked });
    }
}

const WITHHOLDS: Fault = Fault::Client(ClientFault::WithholdsAcks);
const RESET: Fault = Fault::ClientLink(LinkFault::Reset);
const KILLED: Fault = Fault::Instance(InstanceFault::Killed);

type Change = fn(&mut Journal);

/// Each case names the beginnings of the checks that must reject it.
#[test]
fn each_bad_history_is_rejected_by_its_own_checks() {
    assert_eq!(failed(&good()), [""; 0]);
    let cases: &[(&[&str], Change)] = &[
        (&["a truncation"], |journal| {
            journal.elections.member.truncate(2)
        }),
        (&["a truncation"], |journal| {
            journal.elections.groupless.push(Heard::Record((0, 10)))
        }),
        (&["a truncation"], |journal| {
            journal.elections.member.push(Heard::Truncation(0))
        }),
        (&["a truncation"], |journal| {
            _ = journal.elections.groupless.remove(2)
        }),
        (&["1"], |journal| {
            (
                journal.assignments[0].deliveries[1].acked,
                journal.assignments[0].deliveries[1].is_nacked,
            ) = (None, true)
        }),
        (&["1"], |journal| {
            journal.assignments[0].deliveries[2].acked = Some(121)
        }),
        (&["1"], |journal| journal.stored[1].at = LATER + 19),
        (&["2"], |journal| {
            // A duplicate must not hide a loss.
            repeating_after(journal, Ending::Cancelled);
            journal.assignments[1].deliveries.pop();
            journal.stored.pop();
        }),
        (&["2"], |journal| {
            journal.assignments[0].deliveries[0].digest = 9
        }),
        (&["2"], |journal| {
            journal.assignments[1] = assignment(Role::Worker, LATER, &[3, 6])
        }),
        (&["2"], |journal| {
            journal.assignments[1] = assignment(Role::Worker, LATER, &[3, 9])
        }),
        (&["3"], repeating),
        // A record that waits excuses none above it.
        (&["3"], |journal| {
            repeating(journal);
            nack(&mut journal.assignments[0].deliveries[1]);
        }),
        (&["3"], |journal| {
            repeating(journal);
            journal.assignments[0].deliveries.remove(1);
        }),
        // A kill does not excuse an ack from before a Commit that succeeded.
        (&["3"], |journal| {
            repeating(journal);
            nack(&mut journal.assignments[0].deliveries[1]);
            journal.assignments[0].commit_commands = vec![(110, 121)];
            journal.assignments[0].end.0 = Ending::Broken;
            fire(journal, KILLED, Target::Instance(0));
        }),
        // Only what an earlier owner answered may be left out.
        (&["1", "records come"], |journal| {
            repeating_after(journal, Ending::Killed);
            journal.assignments[0].deliveries[2].acked = None;
            journal.assignments[1].deliveries.remove(1);
        }),
        (&[], retrying),
        (&["1"], |journal| the_retry(journal).at = LATER + 31),
        (&["no retry"], |journal| the_retry(journal).due += 1),
        (&["2"], |journal| {
            retrying(journal);
            journal.assignments.pop();
        }),
        (&["3"], |journal| {
            retrying(journal);
            let again = assignment(Role::Worker, LATER + 10, &[3]).deliveries;
            journal.assignments[1].deliveries.extend(again);
        }),
        // The next owner's end excuses nothing that went before.
        (&["3"], |journal| {
            repeating(journal);
            journal.assignments[1].end.0 = Ending::Cancelled;
        }),
        // A cancel does not excuse acks that the server confirmed.
        (&["3"], |journal| {
            repeating(journal);
            journal.assignments[0].end.0 = Ending::Cancelled;
        }),
        // One client's fault does not excuse another.
        (&["3"], |journal| {
            repeating_after(journal, Ending::Clean);
            fire(journal, WITHHOLDS, Target::Client(1));
        }),
        // A kill does not excuse what was heard to be committed.
        (&["3", "a new owner"], |journal| {
            journal.assignments[0].end.0 = Ending::Broken;
            fire(journal, KILLED, Target::Instance(0));
            journal.assignments[1] = assignment(Role::Worker, LATER, &[2, 3]);
        }),
        // A Seek does not excuse what is below its target.
        (&["3"], |journal| {
            repeating(journal);
            seek(journal, 2);
        }),
        (&["3", "records come"], |journal| {
            journal.assignments[1] = assignment(Role::Worker, LATER, &[3, 3])
        }),
        (&["each unclean"], |journal| {
            journal.assignments[0].end.0 = Ending::Lost
        }),
        (&["each unclean"], |journal| {
            journal.assignments[0].end.0 = Ending::Broken;
            fire(journal, KILLED, Target::Instance(1));
            fire(journal, RESET, Target::Client(1));
        }),
        (&["each unclean"], |journal| {
            journal.assignments[0].end.0 = Ending::Lost;
            fire(journal, RESET, Target::Client(0));
        }),
        (&["commits ascend"], |journal| {
            journal
                .stored
                .splice(1..1, [stored(2, 130), stored(3, 131)])
                .for_each(drop)
        }),
        (&["commits ascend"], |journal| {
            journal
                .stored
                .splice(1..1, [stored(1, 130), stored(3, 131)])
                .for_each(drop);
            seek(journal, 2);
        }),
        (&["a new owner"], |journal| {
            repeating(journal);
            journal.assignments[1] = assignment(Role::Worker, LATER, &[3]);
        }),
        (&["auto acks"], |journal| {
            journal.assignments[4] = assignment(Role::AutoWorker, 200, &[1, 2])
        }),
        (&["auto acks"], |journal| {
            journal.assignments[4] = assignment(Role::AutoWorker, 200, &[3])
        }),
        (&["records come"], |journal| {
            journal.assignments[2]
                .deliveries
                .retain(|delivery| delivery.offset != 2)
        }),
        (&["records come"], |journal| {
            journal.assignments[2] = assignment(Role::Broadcast, 100, &[1, 2, 2])
        }),
        (&["keys"], |journal| {
            journal.assignments[0].deliveries.swap(0, 2)
        }),
        (&["keys"], |journal| {
            journal.assignments[0].deliveries[0].acked = Some(105)
        }),
        (&["4"], |journal| journal.assignments[0].committed[0].0 = 2),
        (&["4"], |journal| {
            journal.assignments[0].committed[0].1 = 119
        }),
        (&["4"], |journal| {
            journal.assignments[0].commit_commands[0].1 = 119
        }),
        (&["5"], |journal| journal.notices[0].offset = Some(4)),
        (&["5"], |journal| journal.notices[1].partition = Some(1)),
        (&["5"], |journal| drop(journal.notices.pop())),
        (&["6"], |journal| journal.max_in_flight = 501),
        (&["6"], |journal| journal.peak_mebibytes = 1000),
        (&["6"], |journal| journal.stalls_of_others = 1),
        (&["6"], |journal| journal.window_reuses.push((0, 110))),
        (&["7"], |journal| journal.leftovers.push("a member".into())),
        (&["8"], |journal| {
            drop(journal.watches.insert(1, [("new".into(), 2)].into()))
        }),
        (&["8"], |journal| {
            journal.reported_deleted = [("new".into(), 301)].into()
        }),
        (&["only bad"], |journal| {
            journal.dead_letters.insert(
                (log(), 3),
                DeadLetter {
                    digest: 3,
                    times: vec![LATER + 20],
                },
            );
        }),
        (&["only bad"], |journal| {
            journal
                .dead_letters
                .values_mut()
                .for_each(|dead_letter| dead_letter.digest = 9)
        }),
        (&[], |journal| journal.pauses.push((1000, LATER))),
        (&["skips"], |journal| {
            journal.pauses.push((1000, LATER + 10))
        }),
        (&[], |journal| journal.skips.push((log(), 2, 1000))),
        (&["skips"], |journal| journal.skips.push((log(), 3, 1000))),
        (&[], |journal| limit(journal, LimitFault::SlowLink)),
        (&["3"], |journal| {
            repeating_after(journal, Ending::Clean);
            limit(journal, LimitFault::FetchQuota);
        }),
        (&["only bad"], |journal| {
            let times = vec![LATER + 20];
            (journal.dead_letters).insert((log(), 3), DeadLetter { digest: 3, times });
            limit(journal, LimitFault::ProduceQuota);
        }),
        (&["quotas"], |journal| {
            let dead_letter = journal.dead_letters.get_mut(&(log(), 5)).unwrap();
            dead_letter.times.push(LATER + 25);
            limit(journal, LimitFault::ProduceQuota);
        }),
        (&["quotas"], |journal| {
            let reason = "KAFKA_UNAVAILABLE".into();
            let other = journal.notices[0].clone();
            journal.notices.push(Notice { reason, ..other });
            limit(journal, LimitFault::SlowLink);
        }),
        (&["each unclean"], |journal| {
            journal.assignments[0].end.0 = Ending::Lost;
            limit(journal, LimitFault::SlowLink);
        }),
        // An error in place of a stored write's answer does not excuse a Committed that is false.
        (&["4"], |journal| {
            journal.assignments[0].committed[0].0 = 2;
            fire(journal, Fault::AmbiguousErrors, Target::Brokers);
        }),
        // Nor does it excuse a commit past a record whose dead letter is not stored.
        (&["1"], |journal| {
            journal.stored[1].at = LATER + 19;
            fire(journal, Fault::AmbiguousErrors, Target::Brokers);
            journal.fired[0].to = LATER + 100;
        }),
        (&[], |journal| cut_off(journal, 130)),
        (&["a former leader"], |journal| cut_off(journal, 120)),
        (&["a former leader"], |journal| {
            cut_off(journal, 130);
            let late = &mut journal.assignments[2].deliveries[1..];
            late.iter_mut().for_each(|delivery| delivery.at += 40);
        }),
        (&["takeovers"], |journal| {
            moving(journal, &[(0, 1), (1, 1), (2, 3), (3, 3)])
        }),
        (&["takeovers"], |journal| {
            moving(journal, &[(0, 1), (1, 1), (2, 1), (3, 3), (5, 3)])
        }),
        (&["takeovers"], |journal| {
            moving(journal, &[(0, 1), (1, 1), (2, 3), (3, 3), (5, 3), (1, 4)]);
            fire(journal, KILLED, Target::Instance(0));
        }),
        (&[], |journal| {
            moving(journal, &[(0, 1), (1, 1), (2, 3), (3, 3), (5, 3)])
        }),
        (&["no crash"], |journal| {
            journal.crashes.push("panicked".into())
        }),
        (&["all flows"], |journal| journal.stuck.push(log())),
    ];
    let cases = [cases, failures::CASES].concat();
    for (index, (expected, spoil)) in cases.iter().enumerate() {
        let mut journal = good();
        spoil(&mut journal);
        let failed = failed(&journal);
        let matches = |(name, start): (&&str, &&str)| name.starts_with(start);
        let is_right = failed.len() == expected.len() && failed.iter().zip(*expected).all(matches);
        assert!(is_right, "case {index}: {failed:?}");
    }
    for (name, _) in CHECKS {
        let mut named = cases.iter().flat_map(|(expected, _)| *expected);
        assert!(
            named.any(|start| name.starts_with(start)),
            "{name} has no bad history"
        );
    }
}

#[test]
fn a_repeat_is_put_down_to_its_cause() {
    let uncommitted = |interruption| vec![Cause::Uncommitted(interruption); 2];
    let cases: [(Vec<Cause>, Change); 8] = [
        (uncommitted(Interruption::Abandoned), |journal| {
            repeating_after(journal, Ending::Cancelled)
        }),
        (uncommitted(Interruption::LateAcks), |journal| {
            repeating_after(journal, Ending::Clean);
            fire(journal, WITHHOLDS, Target::Client(0));
        }),
        (uncommitted(Interruption::Disconnected), |journal| {
            repeating_after(journal, Ending::Broken);
            fire(journal, RESET, Target::Client(0));
        }),
        (uncommitted(Interruption::NoCommit), |journal| {
            repeating(journal);
            journal.assignments[0].end.0 = Ending::Lost;
            fire(journal, Fault::Broker(BrokerFault::Killed), Target::Brokers);
        }),
        (vec![], |journal| {
            repeating(journal);
            nack(&mut journal.assignments[0].deliveries[1]);
            journal.assignments[1].deliveries.remove(1);
        }),
        (
            vec![Cause::Unanswered, Cause::Uncommitted(Interruption::Killed)],
            |journal| {
                repeating_after(journal, Ending::Killed);
                journal.assignments[0].deliveries[1].acked = None;
            },
        ),
        (vec![Cause::Seek; 2], |journal| {
            repeating(journal);
            seek(journal, 1);
        }),
        (vec![Cause::FormerOwner], |journal| {
            let late = Delivery {
                at: LATER + 40,
                acked: None,
                ..journal.assignments[1].deliveries[0].clone()
            };
            journal.assignments[0].deliveries.push(late);
            journal.assignments[0].end = (Ending::Lost, LATER + 45);
            fire(
                journal,
                Fault::KafkaLink(LinkFault::RequestsHeld),
                Target::Instance(0),
            );
            journal.fired[0].to = LATER;
        }),
    ];
    for (index, (expected, change)) in cases.into_iter().enumerate() {
        let mut journal = good();
        change(&mut journal);
        let causes = Vec::from_iter(repeats(&journal).into_iter().map(|repeat| repeat.2));
        assert_eq!(
            (causes, failed(&journal)),
            (expected, Vec::new()),
            "case {index}"
        );
    }
}

#[test]
fn faults_in_a_row_keep_a_former_owner_from_learning_of_its_loss_unless_a_gap_parts_them() {
    let stops_reading = LATER + 5000;
    for (first_ends, expected) in [
        (stops_reading, Cause::FormerOwner),
        (LATER + 100, Cause::Unexplained),
    ] {
        let mut journal = good();
        let late = Delivery {
            at: stops_reading + 5000,
            acked: None,
            ..journal.assignments[1].deliveries[0].clone()
        };
        journal.assignments[0].end.1 = late.at;
        for (fault, from, to) in [
            (
                Fault::ClientLink(LinkFault::RepliesLost),
                LATER - 9000,
                first_ends,
            ),
            (
                Fault::Client(ClientFault::StopsReading),
                stops_reading,
                late.at,
            ),
        ] {
            journal.fired.push(Fired {
                fault,
                target: Target::Client(0),
                from,
                to,
                took_effect: true,
            });
        }
        journal.assignments[0].deliveries.push(late);
        let causes = Vec::from_iter(repeats(&journal).into_iter().map(|repeat| repeat.2));
        assert_eq!(causes, [expected]);
    }
}
