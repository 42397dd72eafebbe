//! Fetching from brokers: any log that Java can read, in bounded memory, and never a silent skip.

mod brokers;
mod damage;
mod formats;
mod large;
mod memory;
mod relayed;
pub mod truncation;
mod turns;
