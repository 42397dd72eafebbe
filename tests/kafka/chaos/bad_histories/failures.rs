//! Histories of failing handlers, for the checks of partition order and of the circuit breaker.

use super::{Change, LATER, assignment, log, nack, retrying, stored};
use crate::chaos::{breaker::Attempt, journal::*, run::MAX_ATTEMPTS};

const ORDER: &[&str] = &["partitions take"];
const BREAKER: &[&str] = &["the circuit"];

pub const CASES: &[(&[&str], Change)] = &[
    (&[], |journal| in_order(journal, "0+ 1- 2. 1+ 2+")),
    // The retry is passed.
    (ORDER, |journal| in_order(journal, "0+ 1- 2+ 1+")),
    // The new round begins too late.
    (ORDER, |journal| in_order(journal, "0+ 1- 2. 2+ 1+")),
    // A record is begun too soon, though it has no effect.
    (ORDER, |journal| in_order(journal, "0+ 1- 2- 1+ 2+")),
    // The new round begins too early.
    (&["3", "partitions take"], |journal| {
        in_order(journal, "0+ 1- 2. 0+ 1+ 2+")
    }),
    // A record that was dropped does not excuse the repeat of one that was acked.
    (&["3"], |journal| in_order(journal, "0+ 1+ 1. 2+")),
    // The next owner passes a record that waits.
    (&["1", "partitions take"], |journal| {
        in_order(journal, "0+ 1+ 2-")
    }),
    (&[], |journal| losing_in_order(journal, 1)),
    // A dead letter frees its partition only once it is stored.
    (ORDER, |journal| {
        losing_in_order(journal, 1);
        journal.dead_letters.get_mut(&(log(), 8)).unwrap().times[0] += 500;
    }),
    (&[], |journal| losing_in_order(journal, 4)),
    (BREAKER, |journal| losing_in_order(journal, 5)),
    // An outage does not excuse the dead letter of a record that had attempts left.
    (&["only bad"], |journal| {
        losing_in_order(journal, 1);
        journal.assignments.last_mut().unwrap().deliveries[0]
            .attempt
            .retries = 0;
    }),
    (BREAKER, |journal| {
        losing_in_order(journal, 1);
        journal.assignments.last_mut().unwrap().role = Role::Worker;
    }),
    (&[], |journal| _ = probing(journal)),
    (BREAKER, |journal| {
        probing(journal)[0].attempt.is_alone = false
    }),
    (BREAKER, |journal| probing(journal)[3].attempt.retries = 1),
    // Only a probe may pass other records.
    (&["records come"], |journal| {
        probing(journal)[0].attempt = Attempt::default()
    }),
    // A probe that has succeeded must not come again.
    (&["3", "records come"], |journal| {
        let probe = &mut probing(journal)[0];
        (probe.acked, probe.is_nacked) = (Some(probe.at), false);
    }),
    (BREAKER, |journal| {
        retrying(journal);
        journal.openings = vec![0];
        excuse(&mut journal.assignments[1].deliveries[0]);
    }),
    (&[], |journal| giving_up_after(journal, 60_000)),
    (BREAKER, |journal| giving_up_after(journal, 50_000)),
    // With a breaker, a nack that did not count leaves its record in place.
    (&[], |journal| waiting_in_place(journal, 0)),
    (&["3"], |journal| waiting_in_place(journal, 1)),
    (&["3"], |journal| {
        waiting_in_place(journal, 0);
        journal.has_breaker = false;
    }),
];

/// Each word is an offset, and `+` for an ack, `-` for a nack or `.` for a record that is dropped.
fn deliveries(began: Millis, script: &str) -> Vec<Delivery> {
    let delivery = |(at, word): (Millis, &str)| {
        let (offset, answer) = word.split_at(word.len() - 1);
        let offset = offset.parse().unwrap();
        Delivery {
            offset,
            digest: offset as u64,
            at,
            acked: (answer == "+").then_some(at),
            is_ack_confirmed: answer == "+",
            is_nacked: answer == "-",
            is_dropped: answer == ".",
            attempt: Attempt::default(),
        }
    };
    (began..).zip(script.split(' ')).map(delivery).collect()
}

/// Both workers have partition order, and the first does this.
fn in_order(journal: &mut Journal, script: &str) {
    journal.assignments[0].deliveries = deliveries(100, script);
    journal.assignments[0].role = Role::OrderedWorker;
    journal.assignments[1].role = Role::OrderedWorker;
}

/// A third worker loses this many records to an outage, from offset 8 on, and then acks one.
fn losing_in_order(journal: &mut Journal, count: i64) {
    in_order(journal, "0+ 1+ 2+");
    let last = 8 + count;
    let mut third = assignment(Role::OrderedWorker, LATER + 5000, &Vec::from_iter(8..=last));
    let healthy = journal.written[&log()][&3].clone();
    for delivery in &mut third.deliveries {
        let (offset, digest) = (delivery.offset, delivery.digest);
        let written = Written {
            digest,
            ..healthy.clone()
        };
        (journal.written.get_mut(&log()).unwrap()).insert(offset, written);
        if offset < last {
            nack(delivery);
            delivery.attempt.met_outage = true;
            delivery.attempt.retries = MAX_ATTEMPTS - 1;
            let times = vec![delivery.at];
            (journal.dead_letters).insert((log(), offset), DeadLetter { digest, times });
        }
    }
    journal.assignments.push(third);
    journal.stored.push(stored(last + 1, LATER + 6000));
}

fn excuse(delivery: &mut Delivery) {
    delivery.attempt = Attempt {
        is_alone: true,
        probe_of: Some(0),
        excused_in: Some(0),
        ..delivery.attempt
    };
}

/// The first worker's circuit is open, and its newest record fails as a probe.
fn probing(journal: &mut Journal) -> &mut [Delivery] {
    journal.openings = vec![99];
    let first = &mut journal.assignments[0];
    first.role = Role::Worker;
    first.deliveries = deliveries(100, "2- 0+ 1+ 2+");
    excuse(&mut first.deliveries[0]);
    &mut first.deliveries
}

/// A bad record fails as a probe, and becomes a dead letter when the circuit has been open this long.
fn giving_up_after(journal: &mut Journal, time: Millis) {
    losing_in_order(journal, 1);
    let records = journal.written.get_mut(&log()).unwrap();
    records.get_mut(&8).unwrap().kind = Kind::Poison;
    let probe = &mut journal.assignments.last_mut().unwrap().deliveries[0];
    excuse(probe);
    journal.openings = vec![probe.at - time];
}

/// The group has a retry topic, and yet a nacked record comes again in place, with this count.
fn waiting_in_place(journal: &mut Journal, retries: u32) {
    journal.retry_topic = Some("retries".into());
    journal.has_breaker = true;
    journal.assignments[1].deliveries = deliveries(LATER, "3- 3+");
    journal.assignments[1].deliveries[1].attempt.retries = retries;
}
