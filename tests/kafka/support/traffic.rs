//! Records like a real service's: JSON, with keys and headers, in every codec.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use serde_json::{Value, json};

use super::Kafka;

pub const CODECS: [&str; 5] = ["none", "gzip", "snappy", "lz4", "zstd"];

/// The key and the value of the order with this number.
pub fn order(number: usize) -> (String, String) {
    let customer = format!("customer-{}", number % 997);
    let value = json!({"order": number, "customer": customer}).to_string();
    (customer, value)
}

/// True for one in `count` values of `what`, and always for the same ones.
pub fn is_one_in(count: u64, what: impl Hash) -> bool {
    let mut hasher = DefaultHasher::new();
    what.hash(&mut hasher);
    hasher.finish().is_multiple_of(count)
}

impl Kafka {
    /// Writes orders evenly to `partitions`, in batches as large as the codec allows. `padding` has
    /// the number of spaces to add to each `key`, `value` or `header`.
    pub async fn write_padded(
        &self,
        topic: &str,
        (partitions, count): (i32, usize),
        codec: &str,
        padding: Value,
    ) {
        let settings = json!({"compression.type": codec, "batch.size": 900_000, "linger.ms": 60_000, "buffer.memory": 400 << 20});
        self.ask(json!({
            "op": "orders", "topic": topic, "partitions": partitions, "count": count, "padding": padding, "settings": settings,
        }))
        .await;
    }

    /// Writes these orders with Java's producer, an equal share in each codec.
    pub async fn write_orders(&self, topic: &str, numbers: Range<usize>) {
        let share = numbers.len().div_ceil(CODECS.len());
        for (first, codec) in numbers.clone().step_by(share).zip(CODECS) {
            let count = share.min(numbers.end - first);
            let settings = json!({"compression.type": codec, "batch.size": 16_384});
            self.ask(json!({"op": "orders", "topic": topic, "first": first, "count": count, "settings": settings})).await;
        }
    }
}
