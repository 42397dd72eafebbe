//! The types that cross a session's boundary: its settings, commands and events.

mod command;
mod event;
mod operator;
mod options;
mod retries;
mod spec;

pub use command::*;
pub use event::*;
pub use operator::*;
pub use options::SessionOption;
pub use retries::*;
pub use spec::*;
