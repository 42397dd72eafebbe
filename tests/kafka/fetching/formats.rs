//! The record decoder, against Java's consumer.

use serde_json::json;

use super::memory::drain;
use crate::support::*;

#[tokio::test]
async fn generated_batches_of_every_format_and_codec_read_as_in_java() {
    let mut kafka = Kafka::start(&[]).await;
    let seeds = [1, 2, 3];
    let topic = |seed| format!("formats{seed}");
    for seed in seeds {
        kafka.create(&topic(seed), 1).await;
        kafka.read(&topic(seed)).await;
    }
    kafka.stop("TERM").await;
    for seed in seeds {
        let path = kafka.nodes[0].segment(&topic(seed));
        kafka
            .ask(json!({"op": "segment", "path": path, "seed": seed}))
            .await;
        kafka.nodes[0].remove_indexes(&topic(seed));
    }
    kafka.resume().await;
    let server = Server::start(&kafka).await;

    for seed in seeds {
        let native = kafka.read(&topic(seed)).await;
        assert!(native.len() > 1000, "{}", native.len());
        // Most starts fall within a batch.
        for first in (0..native.len()).step_by(native.len() / 6) {
            let start = offset_in(&topic(seed), 0, native[first]["offset"].as_i64().unwrap());
            let open = of_topic(&topic(seed))
                .with(|open| open.start_offsets = vec![start])
                .to_the_end();
            let ours = server.open(open).await.finish().await.as_native();
            let difference = ours
                .iter()
                .zip(&native[first..])
                .find(|(ours, java)| ours != java);
            assert!(
                difference.is_none(),
                "seed {seed}: {:.2000}",
                format!("{difference:?}")
            );
            assert_eq!(ours.len(), native.len() - first, "seed {seed}");
        }
    }
}

#[tokio::test]
async fn one_batch_of_200_mebibytes_is_decoded_piece_by_piece() {
    let (kafka, server, topic) = stage(1).await;
    let settings = json!({
        "compression.type": "zstd", "batch.size": 250 << 20, "buffer.memory": 260 << 20, "linger.ms": 60_000,
    });
    kafka
        .write(&topic, vec![json!({"size": 100 << 10}); 2048], settings)
        .await;
    let segment = std::fs::read(kafka.nodes[0].segment(&topic)).unwrap();
    let first_length = u32::from_be_bytes(segment[8..12].try_into().unwrap());
    assert_eq!(
        12 + first_length as usize,
        segment.len(),
        "it is not one batch"
    );

    let before = server.process.peak_mebibytes();
    drain(&server, &topic, 2048).await;
    let growth = server.process.peak_mebibytes() - before;
    assert!(growth < 50, "{growth} MiB");
}
