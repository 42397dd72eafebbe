//! What each key does in `top`.

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::state::{Mode, TopState};

const PAGE: isize = 20;
const MAX_SEARCH_BYTES: usize = 256;

pub const HELP: &str = "\
↑ ↓ j k, PgUp PgDn, Home End   Move
→ Enter                        Open a group into its partitions
← Esc                          Go back, or clear the search
/                              Search groups, owners, topics, statuses and causes
s                              Sort by: worst first, lag, time lag, name
?                              This help
q                              Quit

TREND is the lag over two minutes. A height means the same in every row:
▁ 0   ▂ 1+   ▃ 10+   ▄ 100+   ▅ 1,000+   ▆ 10,000+   ▇ 100,000+   █ 1,000,000+";

/// Says whether to go on.
pub fn press(top: &mut TopState, key: KeyEvent) -> bool {
    match (top.mode, key.code) {
        (_, KeyCode::Char('c')) if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
        (Mode::Searching, KeyCode::Char(typed)) => {
            top.search
                .extend((top.search.len() < MAX_SEARCH_BYTES).then_some(typed));
        }
        (Mode::Searching, KeyCode::Backspace) => drop(top.search.pop()),
        (Mode::Searching, KeyCode::Esc) => {
            top.search.clear();
            top.mode = Mode::Browsing;
        }
        (_, KeyCode::Char('q')) => return false,
        (Mode::Searching, KeyCode::Enter) | (Mode::Help, _) => top.mode = Mode::Browsing,
        (_, KeyCode::Char('/')) => {
            top.partition = None;
            top.mode = Mode::Searching;
        }
        (_, KeyCode::Char('?')) => top.mode = Mode::Help,
        (_, KeyCode::Char('s')) => top.order = top.order.next(),
        (_, KeyCode::Up | KeyCode::Char('k')) => top.step(-1),
        (_, KeyCode::Down | KeyCode::Char('j')) => top.step(1),
        (_, KeyCode::PageUp) => top.step(-PAGE),
        (_, KeyCode::PageDown) => top.step(PAGE),
        (_, KeyCode::Home) => top.step(isize::MIN),
        (_, KeyCode::End) => top.step(isize::MAX),
        (Mode::Browsing, KeyCode::Enter | KeyCode::Right) => top.open(),
        (_, KeyCode::Esc) if top.partition.is_none() => top.search.clear(),
        (_, KeyCode::Esc | KeyCode::Left | KeyCode::Backspace) => top.partition = None,
        _ => {}
    }
    true
}
