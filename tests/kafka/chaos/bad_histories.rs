//! Each check passes a good journal, and rejects the bad ones that are its own.

use super::{
    checks::CHECKS,
    faults::{ClientFault, Fault},
    journal::*,
    repeats::{Cause, repeats},
};

fn log() -> Log {
    Log {
        topic: "orders".into(),
        topic_id: "id".into(),
        partition: 0,
    }
}

/// It acks each offset as it comes, at `began` plus the offset.
fn spell(role: Role, began: Millis, offsets: &[i64]) -> Spell {
    let delivery = |&offset: &i64| Delivery {
        offset,
        digest: offset as u64,
        at: began + offset,
        acked: Some(began + offset),
        is_nacked: false,
    };
    Spell {
        role,
        log: log(),
        start: offsets[0],
        began,
        deliveries: offsets.iter().map(delivery).collect(),
        committed: Vec::new(),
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
fn good() -> Journal {
    use Kind::*;
    let kinds = [
        Healthy, Healthy, Healthy, Healthy, Expired, Oversize, Aborted, Deleted,
    ];
    let written = |(at, kind): (i64, _)| {
        (
            at,
            Written {
                kind,
                digest: at as u64,
                at: 0,
            },
        )
    };
    let notice = |reason: &str, offset| Notice {
        reason: reason.into(),
        topic: "orders".into(),
        partition: Some(0),
        offset,
        at: 210,
    };
    let mut first = spell(Role::Worker, 100, &[0, 1, 2]);
    first.committed = vec![(3, 121)];
    Journal {
        written: [(log(), (0..).zip(kinds).map(written).collect())].into(),
        spells: vec![
            first,
            spell(Role::Worker, 200, &[3]),
            spell(Role::Listener, 100, &[1, 2, 3, 5]),
        ],
        stored: vec![stored(3, 120), stored(8, 230)],
        letters: [((log(), 5), Letter { digest: 5, at: 220 })].into(),
        notices: vec![
            notice("RECORDS_EXPIRED", Some(5)),
            notice("RECORD_TOO_LARGE", Some(5)),
            notice("TOPIC_RECREATED", None),
        ],
        topics: [("new".into(), 1)].into(),
        deleted: [("id".into(), 300)].into(),
        watches: [(0, [("new".into(), 1)].into())].into(),
        reported_deleted: [("id".into(), 301)].into(),
        ..Journal::default()
    }
}

fn failed(journal: &Journal) -> Vec<&'static str> {
    let failed = CHECKS
        .iter()
        .filter(|(_, check)| !check(journal).is_empty());
    failed.map(|(name, _)| *name).collect()
}

fn repeating(journal: &mut Journal) {
    journal.spells[1] = spell(Role::Worker, 200, &[1, 2, 3]);
}

type Change = fn(&mut Journal);

#[test]
fn each_bad_history_is_rejected_by_its_own_check() {
    assert_eq!(failed(&good()), [""; 0]);
    let cases: [(&str, Change); 28] = [
        ("1", |it| it.spells[0].deliveries[1].acked = None),
        ("1", |it| it.spells[0].deliveries[0].acked = Some(121)),
        ("1", |it| it.stored[1].at = 219),
        ("2", |it| {
            // A duplicate must not hide a loss.
            it.spells[0].end.0 = Ending::Broken;
            it.spells[1] = spell(Role::Worker, 200, &[2]);
            it.stored.pop();
        }),
        ("2", |it| it.spells[0].deliveries[0].digest = 9),
        ("2", |it| it.spells[1] = spell(Role::Worker, 200, &[3, 6])),
        ("2", |it| it.spells[1] = spell(Role::Worker, 200, &[3, 9])),
        ("2", |it| {
            it.spells[2].deliveries.retain(|it| it.offset != 2)
        }),
        ("3", repeating),
        ("3", |it| {
            repeating(it);
            it.spells[1].end.0 = Ending::Broken;
        }),
        ("3", |it| it.spells[1] = spell(Role::Worker, 200, &[3, 3])),
        ("3", |it| {
            it.spells[2] = spell(Role::Listener, 100, &[1, 2, 2])
        }),
        ("3", |it| {
            (it.gentle_until, it.spells[0].end.0) = (1000, Ending::Lost)
        }),
        ("4", |it| it.spells[0].committed[0].0 = 2),
        ("4", |it| it.spells[0].committed[0].1 = 119),
        ("5", |it| it.notices[0].offset = Some(4)),
        ("5", |it| it.notices[1].partition = Some(1)),
        ("5", |it| drop(it.notices.pop())),
        ("6", |it| it.most_out = 501),
        ("6", |it| it.peak_mebibytes = 1000),
        ("6", |it| it.stalls_of_others = 1),
        ("7", |it| it.leftovers.push("a member".into())),
        ("8", |it| {
            drop(it.watches.insert(1, [("new".into(), 2)].into()))
        }),
        ("8", |it| it.reported_deleted = [("new".into(), 301)].into()),
        ("only bad", |it| {
            it.letters.insert((log(), 3), Letter { digest: 3, at: 220 });
        }),
        ("only bad", |it| {
            it.letters.values_mut().for_each(|letter| letter.digest = 9)
        }),
        ("no crash", |it| it.crashes.push("panicked".into())),
        ("all flows", |it| it.stuck.push(log())),
    ];
    for (index, (check, spoil)) in cases.into_iter().enumerate() {
        let mut journal = good();
        spoil(&mut journal);
        let failed = failed(&journal);
        assert!(
            matches!(failed[..], [only] if only.starts_with(check)),
            "case {index}: {failed:?}"
        );
    }
}

#[test]
fn a_repeat_is_put_down_to_its_cause() {
    let cases: [(&[Cause], Change); 4] = [
        (&[Cause::Unclean(Ending::Broken); 2], |it| {
            it.spells[0].end.0 = Ending::Broken
        }),
        (&[Cause::Unclean(Ending::Late); 2], |it| {
            let fault = Fault::Client(ClientFault::WithholdsAcks);
            it.fired.push(Fired {
                fault,
                from: 0,
                to: 140,
            });
        }),
        (&[Cause::AboveUnsettled], |it| {
            let nacked = &mut it.spells[0].deliveries[1];
            (nacked.acked, nacked.is_nacked) = (None, true);
        }),
        (&[Cause::AboveUnsettled], |it| {
            it.spells[0] = spell(Role::KeyedWorker, 100, &[0, 2])
        }),
    ];
    for (expected, change) in cases {
        let mut journal = good();
        repeating(&mut journal);
        change(&mut journal);
        let causes = Vec::from_iter(repeats(&journal).into_iter().map(|it| it.2));
        assert_eq!(causes, expected);
    }
}
