//! What a client keeps so that its next session can take over.

use super::{Command, Event, v1};

#[derive(Clone, Default)]
pub struct Receipts {
    bytes: Vec<u8>,
    acked_ids: Vec<u64>,
}

impl Receipts {
    pub fn on_event(&mut self, event: &Event) {
        match event {
            Event::Batch(batch) => self.bytes.extend(&batch.receipt),
            Event::Checkpoint(checkpoint) => {
                self.bytes = checkpoint.receipt.to_vec();
                let counted = self.acked_ids.len().min(checkpoint.acked_count as usize);
                self.acked_ids.drain(..counted);
            }
            _ => {}
        }
    }

    pub fn on_command(&mut self, command: &Command) {
        match command {
            Command::Ack(ack) if ack.produce.is_empty() => self.acked_ids.extend(&ack.ids),
            _ => {}
        }
    }

    pub fn takeover(&self, held_ids: Vec<u64>) -> v1::Takeover {
        v1::Takeover {
            receipts: self.bytes.clone().into(),
            acked_ids: self.acked_ids.clone(),
            held_ids,
            partitions: Vec::new(),
        }
    }
}
