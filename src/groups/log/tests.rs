//! The decoder on cut-off and garbled records. Kafka's own classes check it in `tests/kafka`.

use super::decode::{Decoded, LogEntry, decode, head};
use crate::model::{TopicPartition, limits::MIB, offsets_partition};

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat()
}

fn compact(text: &str) -> Vec<u8> {
    [&[text.len() as u8 + 1], text.as_bytes()].concat()
}

fn int(number: i32) -> Vec<u8> {
    number.to_be_bytes().into()
}

fn key(kind: u8, rest: &[Vec<u8>]) -> Vec<u8> {
    [vec![0, kind], text("group"), rest.concat()].concat()
}

fn assigned(topic: &str, partitions: i32) -> Vec<u8> {
    let list = (0..partitions).flat_map(int).collect();
    [
        vec![0, 1],
        int(1),
        text(topic),
        int(partitions),
        list,
        int(-1),
    ]
    .concat()
}

fn classic_group(assignment: Vec<u8>) -> Vec<u8> {
    let header = [
        vec![0, 3],
        text("consumer"),
        int(1),
        text("range"),
        text("m"),
        vec![0; 8],
    ];
    let member = [
        text("m"),
        vec![255; 2],
        text("client"),
        text("/host"),
        int(1),
        int(1),
        int(0),
    ];
    [
        header.concat(),
        int(1),
        member.concat(),
        int(assignment.len() as i32),
        assignment,
    ]
    .concat()
}

/// A key and a value of each kind that is decoded.
fn samples() -> [(Vec<u8>, Vec<u8>); 6] {
    let commit_key = key(1, &[text("topic"), int(0)]);
    let member = [
        vec![0; 4],
        compact("client"),
        compact("/host"),
        vec![2],
        compact("topic"),
    ];
    let member_assignment = [
        vec![0; 11],
        vec![2],
        vec![7; 16],
        vec![3],
        int(0),
        int(1),
        vec![0, 1, 0],
    ];
    [
        (
            commit_key.clone(),
            [vec![0, 1], vec![0; 8], text("note"), vec![0; 16]].concat(),
        ),
        (
            commit_key,
            [
                vec![0, 4],
                vec![0; 12],
                compact("note"),
                vec![0; 8],
                vec![1, 9, 1, 0],
            ]
            .concat(),
        ),
        (key(2, &[]), classic_group(assigned("topic", 3))),
        (key(3, &[]), [vec![0, 0], int(5), vec![0]].concat()),
        (
            key(5, &[text("m")]),
            [member.concat(), vec![0], int(1), vec![0, 0]].concat(),
        ),
        (key(8, &[text("m")]), member_assignment.concat()),
    ]
}

#[test]
fn a_record_decodes_whole_and_never_when_cut_off_or_overlong() {
    for (key, value) in samples() {
        assert!(decode(&key, Some(&value)).is_some(), "{key:?}");
        assert!((0..key.len()).all(|end| decode(&key[..end], Some(&value)).is_none()));
        assert!((0..value.len()).all(|end| decode(&key, Some(&value[..end])).is_none()));
        assert_eq!(decode(&key, Some(&[&value[..], &[0]].concat())), None);
    }
}

#[test]
fn garbled_records_cause_no_panic_and_no_large_allocation() {
    let mut rng = fastrand::Rng::with_seed(4);
    let mut decoded = 0;
    let lengths: [&[u8]; 4] = [
        &[0x7f, 255, 255, 255],
        &[255; 4],
        &[255, 255, 255, 255, 7],
        &[0, 15, 0, 0],
    ];
    let samples = samples();
    for _ in 0..100_000 {
        let (mut key, mut value) = samples[rng.usize(..samples.len())].clone();
        for _ in 0..rng.u8(1..4) {
            let bytes = if rng.u8(..5) == 0 {
                &mut key
            } else {
                &mut value
            };
            let at = rng.usize(..bytes.len());
            let garbage = match rng.bool() {
                true => lengths[rng.usize(..lengths.len())].to_vec(),
                false => vec![rng.u8(..)],
            };
            let overwritten = if rng.bool() { garbage.len() } else { 0 };
            bytes.splice(at..bytes.len().min(at + overwritten), garbage);
        }
        let used = allocation_counter::measure(|| {
            decoded += usize::from(decode(&key, Some(&value)).is_some());
            drop((
                head(&key),
                decode(&key, None),
                crate::kafka::consumer_assignment(&value, &mut Default::default()),
            ));
        });
        assert!(used.bytes_max < 8192, "{used:?} for {key:?} {value:?}");
    }
    assert!((1000..90_000).contains(&decoded), "{decoded}");
}

#[test]
fn a_record_that_would_swell_is_left_undecoded() {
    let value = classic_group(assigned(&"t".repeat(249), 250_000));
    let used = allocation_counter::measure(|| assert_eq!(decode(&key(2, &[]), Some(&value)), None));
    assert!(used.bytes_max < 2 * MIB as u64, "{used:?}");
}

#[test]
fn a_members_bad_assignment_spoils_only_its_partitions() {
    let whole = assigned("topic", 1);
    let partitions = |bytes: &[u8]| match decode(&key(2, &[]), Some(&classic_group(bytes.into()))) {
        Some(Decoded::Entry(LogEntry::Generation(mut group))) => {
            Vec::from_iter(group.members.remove(0).partitions)
        }
        other => panic!("{other:?}"),
    };
    assert_eq!(partitions(&whole), [TopicPartition::new("topic", 0)]);
    assert!((0..whole.len() - 4).all(|end| partitions(&whole[..end]).is_empty()));
}

#[test]
fn groups_hash_as_in_java() {
    for (group, of_50, of_3) in [
        ("test-17", 13, 1),
        ("", 0, 0),
        ("消费者组", 38, 1),
        ("group-🚀", 35, 2),
        ("polygenelubricants", 0, 0),
    ] {
        assert_eq!(
            [50, 3].map(|count| offsets_partition(group, count)),
            [of_50, of_3],
            "{group}"
        );
    }
}
