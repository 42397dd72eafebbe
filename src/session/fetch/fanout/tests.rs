use std::{sync::Arc, time::Duration};

use super::*;
use crate::model::RecordFilter;

fn keyed(offset: i64, key: u8) -> Record {
    Record::new(
        FetchPosition::at(offset),
        None,
        Some(&[key, b'!']),
        None,
        &[],
    )
}

fn subscribe(buffer: &mut FanoutBuffer, partition: &TopicPartition, key: u8) -> SubscriberId {
    let filter = match key % 2 {
        0 => RecordFilter::of_keys([vec![key, b'!']].into(), [].into()),
        _ => RecordFilter::of_keys([].into(), [vec![key]].into()),
    };
    let id = buffer.add_subscriber(SharedNotify::default(), false);
    buffer.set_filter(id, &Arc::new(filter));
    buffer.use_index(id, true, [].iter());
    assert!(buffer.join(id, (partition, None), FetchPosition::at(0), true));
    buffer.take_changes();
    id
}

#[test]
fn a_record_wakes_only_its_subscriber_and_the_others_hear_later_how_far_it_is() {
    let partition = TopicPartition::new("t", 0);
    let mut buffer = FanoutBuffer::new(1000);
    let ids = Vec::from_iter((0..100).map(|key| subscribe(&mut buffer, &partition, key)));
    for offset in 0..50 {
        buffer.on_reader_event(ReaderEvent::Records(
            partition.clone(),
            vec![keyed(offset, 7)],
        ));
        assert_eq!(buffer.take_notifications().len(), 1);
        assert_eq!(buffer.read(ids[7], 1000).len(), 1);
    }
    buffer.report_progress(Instant::now());
    assert_eq!(buffer.take_notifications().len(), 99);
    let events = buffer.read(ids[8], 1000);
    assert!(
        matches!(events[..], [FanoutEvent::Read(ReaderEvent::Reached(_, end))] if end.offset == 50)
    );
}

#[test]
fn no_subscriber_passes_a_record_with_its_key() {
    let partition = TopicPartition::new("t", 0);
    let (mut evictions, mut finished) = (0, 0);
    for seed in 0..300 {
        let rng = &mut fastrand::Rng::with_seed(seed);
        let mut buffer = FanoutBuffer::new(rng.usize(2000..200_000));
        let mut now = Instant::now();
        let mut log = Vec::new();
        let mut next = BTreeMap::from_iter(
            (0..4).map(|key| ((key, subscribe(&mut buffer, &partition, key)), 0)),
        );
        let mut read = |buffer: &mut FanoutBuffer, log: &[u8], chosen: u8, budget| {
            next.retain(|&(key, id), next| {
                let mut pass_to = |position: FetchPosition, given: usize| {
                    assert!(
                        !log[*next..position.offset as usize].contains(&key),
                        "seed {seed}"
                    );
                    *next = position.offset as usize + given;
                };
                for event in (key == chosen)
                    .then(|| buffer.read(id, budget))
                    .into_iter()
                    .flatten()
                {
                    match event {
                        FanoutEvent::Read(ReaderEvent::Records(_, records)) => {
                            records
                                .iter()
                                .for_each(|record| pass_to(record.position, 1));
                        }
                        FanoutEvent::Read(ReaderEvent::Reached(_, end)) => pass_to(end, 0),
                        FanoutEvent::Evicted(_, position) => {
                            pass_to(position, 0);
                            evictions += 1;
                            return false;
                        }
                        FanoutEvent::Read(_) => {}
                    }
                }
                true
            });
        };
        for _ in 0..200 {
            match rng.u8(..8) {
                0 => {
                    now += Duration::from_millis(600);
                    buffer.report_progress(now);
                }
                1 => buffer.use_index(rng.u64(1..5), rng.bool(), [&partition].into_iter()),
                2..5 => {
                    let (first, count) = (log.len(), if rng.u8(..40) == 0 { 700 } else { 3 });
                    log.extend(
                        (0..count).map(|_| rng.u8(..12).min(rng.u8(..12)).saturating_sub(2)),
                    );
                    let records = (first..log.len()).map(|at| keyed(at as i64, log[at]));
                    buffer.on_reader_event(ReaderEvent::Records(
                        partition.clone(),
                        records.collect(),
                    ));
                }
                _ => read(&mut buffer, &log, rng.u8(..4), rng.usize(1..500)),
            }
        }
        buffer.report_progress(now + Duration::from_secs(9));
        (0..4).for_each(|key| read(&mut buffer, &log, key, usize::MAX));
        assert!(next.values().all(|&next| next == log.len()), "seed {seed}");
        finished += next.len();
    }
    assert!(evictions > 100 && finished > 100, "{evictions} {finished}");
}
