use bytes::BufMut;

use super::*;

fn broker(id: i32) -> Option<Broker> {
    Some(Broker::new(id, "localhost", 9092 + id))
}

fn position(offset: i64, epoch: i32) -> FetchPosition {
    FetchPosition {
        offset,
        leader_epoch: Some(epoch),
    }
}

/// Broker 1 leads it, in epoch 9.
fn routed(start: FetchPosition) -> PartitionFetch {
    let mut partition = PartitionFetch::new(TopicPartition::new("orders", 0), start, None);
    partition.route = Some(Route {
        leader: Leader {
            broker: broker(1).unwrap(),
            epoch: Some(9),
        },
        validity: Validity::default(),
        topic_id: None,
        is_validated: false,
        follower: None,
    });
    partition
}

/// With the headers of batches of ten records, each given by its first offset and epoch.
fn answer(batches: &[(i64, i32)]) -> FetchedPartition {
    let mut records = Vec::new();
    for &(offset, epoch) in batches {
        records.put_i64(offset);
        records.put_i32(49);
        records.put_i32(epoch);
        records.put_i8(2);
        records.put_bytes(0, 6);
        records.put_i32(9);
        records.put_bytes(0, 34);
    }
    FetchedPartition {
        index: 0,
        error_code: 0,
        high_watermark: 1000,
        last_stable_offset: 1000,
        diverging_epoch: None,
        aborted: Vec::new(),
        preferred_replica: None,
        records: records.into(),
    }
}

fn events(partition: &mut PartitionFetch, answer: FetchedPartition) -> Vec<ReaderEvent> {
    let context = Context {
        now: Instant::now(),
        isolation: Isolation::ReadCommitted,
        error_backoff: Duration::ZERO,
        broker: &broker,
    };
    let mut outputs = Vec::new();
    partition.on_answer(&context, answer, &mut outputs);
    let event = |output| match output {
        Output::Event(event) => Some(event),
        Output::Batches(..) => None,
    };
    outputs.into_iter().filter_map(event).collect()
}

#[test]
fn the_logs_agree_until_an_epoch_ends_in_either() {
    for (leaders_end, agreed) in [
        (position(25, 4), Some(25)),
        // The new leader has more of epoch 2 than the old one had, and none of epoch 4.
        (position(28, 2), Some(20)),
        (position(15, 2), Some(15)),
        // Only a later epoch without records is gone.
        (position(30, 4), None),
    ] {
        let mut partition = routed(position(0, 2));
        events(&mut partition, answer(&[(0, 2), (10, 2), (20, 4)]));
        let diverged = FetchedPartition {
            diverging_epoch: Some(leaders_end),
            ..answer(&[])
        };
        let point = events(&mut partition, diverged)
            .pop()
            .map(|event| match event {
                ReaderEvent::Diverged(_, point) => point.offset,
                other => panic!("{other:?}"),
            });
        assert_eq!((point, partition.is_stopped), (agreed, agreed.is_some()));
    }
}

#[test]
fn a_follower_is_read_only_after_the_leader_has_checked_the_epoch_and_never_resets_the_offset() {
    let now = Instant::now();
    let mut partition = routed(position(0, 2));
    assert!(!partition.may_use_follower());
    events(&mut partition, answer(&[(0, 2)]));
    assert!(partition.may_use_follower());
    events(
        &mut partition,
        FetchedPartition {
            preferred_replica: Some(2),
            ..answer(&[])
        },
    );
    assert_eq!(partition.broker(now).cloned(), broker(2));

    let error_code = ResponseError::OffsetOutOfRange.code();
    assert!(
        events(
            &mut partition,
            FetchedPartition {
                error_code,
                ..answer(&[])
            }
        )
        .is_empty()
    );
    assert_eq!(partition.broker(now), None);
    assert_eq!(partition.next, position(10, 2));
}

#[test]
fn a_batch_with_a_damaged_offset_moves_nothing() {
    let mut partition = routed(position(0, 2));
    let events = events(&mut partition, answer(&[(0, 2), (5000, 2), (20, 2)]));
    assert!(matches!(events[..], [ReaderEvent::Unreadable(..)]));
    assert_eq!(partition.next, position(10, 2));
}

#[test]
fn batches_that_were_written_while_the_broker_read_are_taken() {
    // Compaction has removed the offsets from 990 to the high watermark.
    let mut partition = routed(position(980, 2));
    let events = events(&mut partition, answer(&[(980, 2), (1000, 2), (1010, 2)]));
    assert!(matches!(events[..], [ReaderEvent::Reached(_, end)] if end.offset == 1020));
}

/// The header of a compressed message of format 0 or 1, which has only its last offset.
fn wrapper(magic: i8, last_offset: i64, high_watermark: i64) -> FetchedPartition {
    let mut records = Vec::new();
    records.put_i64(last_offset);
    records.put_i32(22);
    records.put_i32(0);
    records.put_i8(magic);
    records.put_i8(1);
    records.put_bytes(0, 16);
    FetchedPartition {
        high_watermark,
        last_stable_offset: high_watermark,
        records: records.into(),
        ..FetchedPartition::default()
    }
}

#[test]
fn a_legacy_wrapper_that_was_written_while_the_broker_read_is_taken_from_the_next_answer() {
    for magic in [0, 1] {
        let mut partition = routed(FetchPosition::at(1000));
        let first = events(&mut partition, wrapper(magic, 1009, 1000));
        assert!(matches!(first[..], [ReaderEvent::Reached(_, end)] if end.offset == 1000));
        let second = events(&mut partition, wrapper(magic, 1009, 1010));
        assert!(matches!(second[..], [ReaderEvent::Reached(_, end)] if end.offset == 1010));

        // One whose offset is damaged stays beyond the end.
        assert!(events(&mut partition, wrapper(magic, 5000, 1020)).is_empty());
        let again = events(&mut partition, wrapper(magic, 5000, 1020));
        assert!(matches!(again[..], [ReaderEvent::Unreadable(..)]));
        assert_eq!(partition.next.offset, 1010);
    }
}
