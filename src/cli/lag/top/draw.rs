//! Draws `top`. A narrow terminal loses the least important columns first.

use std::collections::VecDeque;

use itertools::Itertools;
use ratatui::{
    Frame,
    layout::{Constraint, Layout, Rect},
    style::{Color, Style, Stylize},
    symbols::bar,
    text::{Line, Span},
    widgets::{HighlightSpacing, Paragraph, Row, Table, TableState, Wrap},
};

use super::{
    keys::HELP,
    state::{GroupRow, Mode, TREND_STEPS, TopState},
};
use crate::{
    api::v1::{self, LagStatus},
    cli::{
        lag::format::{age, cause, details, is_in_trouble, owner, rate, status, total},
        output::{number, or_dash},
    },
    model::text::plain,
};

const GAP: u16 = 2;
/// As wide as a gap.
const CURSOR: &str = "▶ ";

struct Column<T> {
    heading: &'static str,
    /// The first column has what the others leave, and at least this.
    width: u16,
    /// Columns of a higher rank are dropped first.
    rank: u8,
    is_number: bool,
    cell: fn(&T) -> Span<'static>,
}

const fn text<T>(
    heading: &'static str,
    width: u16,
    rank: u8,
    cell: fn(&T) -> Span<'static>,
) -> Column<T> {
    Column {
        heading,
        width,
        rank,
        is_number: false,
        cell,
    }
}

const fn figure<T>(
    heading: &'static str,
    width: u16,
    rank: u8,
    cell: fn(&T) -> Span<'static>,
) -> Column<T> {
    Column {
        is_number: true,
        ..text(heading, width, rank, cell)
    }
}

const GROUPS: &[Column<GroupRow>] = &[
    text("GROUP", 16, 0, |row| plain(&row.group.group_id).into()),
    text("STATUS", 14, 0, |row| badge(row.group.status())),
    text("CAUSE", 19, 3, |row| cause(row.group.cause()).into()),
    text("OWNER", 12, 7, |row| plain(owner(&row.group)).into()),
    figure("MEMBERS", 7, 8, |row| number(row.group.member_count).into()),
    figure("LAG", 10, 1, |row| total(&row.group).into()),
    text("TREND", TREND_STEPS as u16, 4, |row| {
        sparkline(&row.trend).fg(colour(row.group.status()))
    }),
    figure("TIME LAG", 8, 2, |row| age(row.group.max_time_lag).into()),
    figure("IN/S", 6, 6, |row| rate(row.group.produce_rate).into()),
    figure("OUT/S", 6, 6, |row| rate(row.group.consume_rate).into()),
    figure("CATCH UP", 8, 5, |row| {
        age(row.group.time_to_catch_up).into()
    }),
];

const PARTITIONS: &[Column<v1::PartitionLag>] = &[
    text("PARTITION", 16, 0, |partition| {
        format!("{}:{}", plain(&partition.topic), partition.partition()).into()
    }),
    text("STATUS", 14, 0, |partition| {
        if partition.ignored {
            "ignored".dim()
        } else {
            badge(partition.status())
        }
    }),
    text("CAUSE", 19, 4, |partition| cause(partition.cause()).into()),
    figure("COMMITTED", 12, 3, |partition| {
        number(partition.committed_offset).into()
    }),
    figure("END", 12, 3, |partition| {
        number(partition.log_end_offset).into()
    }),
    figure("LAST STABLE", 12, 6, |partition| {
        number(partition.last_stable_offset).into()
    }),
    figure("LAG", 10, 1, |partition| number(partition.lag).into()),
    figure("TIME LAG", 8, 2, |partition| age(partition.time_lag).into()),
    text("CLIENT", 24, 5, |partition| {
        or_dash(&plain(&partition.client_id)).into()
    }),
    text("HOST", 16, 7, |partition| {
        or_dash(&plain(&partition.host)).into()
    }),
];

pub fn draw(frame: &mut Frame, top: &TopState) {
    if top.mode == Mode::Help {
        return frame.render_widget(Paragraph::new(HELP), frame.area());
    }
    let heights = [
        Constraint::Length(2),
        Constraint::Fill(1),
        Constraint::Length(3),
        Constraint::Length(1),
    ];
    let [title, body, why, keys] = Layout::vertical(heights).areas(frame.area());
    let (ranked, cursor) = top.ranking();
    let selected = ranked.get(cursor).map(|row| &row.group);
    let heading = match (selected, top.partition) {
        (Some(group), Some(row)) => {
            table(
                frame,
                body,
                PARTITIONS,
                &Vec::from_iter(&group.partitions),
                row,
            );
            frame.render_widget("↑↓ move  ← back  ? help  q quit".dim(), keys);
            Line::from(vec![
                plain(&group.group_id).bold(),
                "  ".into(),
                badge(group.status()),
            ])
        }
        _ => {
            table(frame, body, GROUPS, &ranked, cursor);
            let hint = match top.mode {
                Mode::Searching => {
                    format!("/{}▏  Enter keep  Esc clear", plain(&top.search)).into()
                }
                _ => "↑↓ move  → partitions  / search  s sort  ? help  q quit".dim(),
            };
            frame.render_widget(hint, keys);
            let shown = match top.search.is_empty() {
                true => ranked.len().to_string(),
                false => format!(
                    "{} of {} with \"{}\"",
                    ranked.len(),
                    top.group_count(),
                    plain(&top.search)
                ),
            };
            let in_trouble = ranked
                .iter()
                .filter(|row| is_in_trouble(&row.group))
                .count();
            let counts = format!(
                "  groups: {shown}  in trouble: {in_trouble}  sorted by: {}",
                top.order
            );
            Line::from(vec!["topicwire".bold(), counts.into()])
        }
    };
    let trouble = top.trouble.as_deref().map(plain).unwrap_or_default();
    frame.render_widget(
        Paragraph::new(vec![heading, trouble.yellow().into()]),
        title,
    );
    let explanation = selected
        .map(|group| plain(&details(group)))
        .unwrap_or_default();
    frame.render_widget(Paragraph::new(explanation).wrap(Wrap { trim: true }), why);
}

fn table<T>(frame: &mut Frame, area: Rect, all: &[Column<T>], items: &[&T], cursor: usize) {
    let up_to = |rank| all.iter().filter(move |column| column.rank <= rank);
    let fits = |&rank: &u8| up_to(rank).map(|column| column.width + GAP).sum::<u16>() <= area.width;
    let columns: Vec<_> = up_to((0..10).rfind(fits).unwrap_or(0)).collect();
    let row = |cell: &dyn Fn(&Column<T>) -> Span<'static>| {
        let line = |column: &&Column<T>| match column.is_number {
            true => Line::from(cell(column)).right_aligned(),
            false => Line::from(cell(column)),
        };
        Row::new(columns.iter().map(line))
    };
    let height = usize::from(area.height.saturating_sub(1)).max(1);
    let cursor = cursor.min(items.len().saturating_sub(1));
    let page = items.iter().skip(cursor / height * height).take(height);
    let rows = page.map(|item| row(&|column| (column.cell)(item)));
    let widths = columns
        .iter()
        .skip(1)
        .map(|column| Constraint::Length(column.width));
    let table = Table::new(rows, [Constraint::Fill(1)].into_iter().chain(widths))
        .header(row(&|column| column.heading.bold()))
        .column_spacing(GAP)
        // Reversed colours would turn a sparkline upside down.
        .highlight_symbol(CURSOR)
        .highlight_spacing(HighlightSpacing::Always)
        .row_highlight_style(Style::new().bold());
    frame.render_stateful_widget(
        table,
        area,
        &mut TableState::new().with_selected(cursor % height),
    );
}

fn colour(status: LagStatus) -> Color {
    match status {
        LagStatus::Ok => Color::Green,
        LagStatus::FallingBehind | LagStatus::Rewound => Color::Yellow,
        LagStatus::Stalled | LagStatus::Stopped | LagStatus::DataLost => Color::Red,
        LagStatus::Unspecified | LagStatus::Unknown | LagStatus::Abandoned => Color::Reset,
    }
}

fn badge(of: LagStatus) -> Span<'static> {
    status(of).fg(colour(of))
}

/// The newest is at the right, and what is unknown is blank. Each step is a power of ten.
fn sparkline(trend: &VecDeque<Option<i64>>) -> String {
    use bar::*;
    const BARS: [&str; 8] = [
        ONE_EIGHTH,
        ONE_QUARTER,
        THREE_EIGHTHS,
        HALF,
        FIVE_EIGHTHS,
        THREE_QUARTERS,
        SEVEN_EIGHTHS,
        FULL,
    ];
    let level = |lag: i64| {
        lag.checked_ilog10()
            .map_or(0, |power| power as usize + 1)
            .min(BARS.len() - 1)
    };
    let bars = trend
        .iter()
        .map(|lag| lag.map_or(" ", |lag| BARS[level(lag)]))
        .join("");
    format!("{bars:>TREND_STEPS$}")
}

#[cfg(test)]
mod tests {
    use ratatui::{Terminal, backend::TestBackend, crossterm::event::KeyCode};
    use v1::watch_lag_response::{Event, Synced};

    use super::{super::keys::press, *};

    fn top() -> TopState {
        let mut top = TopState::new(tokio::time::Instant::now());
        for (id, status) in [
            ("calm", LagStatus::Ok),
            ("stuck\u{1b}[2J", LagStatus::Stalled),
        ] {
            top.on_event(Event::Group(v1::GroupLag {
                group_id: id.into(),
                status: status.into(),
                total_lag: Some(1234),
                partitions: vec![v1::PartitionLag {
                    topic: format!("of-{}", &id[..4]),
                    ..Default::default()
                }],
                ..Default::default()
            }));
        }
        top.on_event(Event::Synced(Synced {}));
        top
    }

    fn screen(top: &TopState, width: u16, height: u16) -> String {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        let frame = terminal.draw(|frame| draw(frame, top)).unwrap();
        frame
            .buffer
            .content
            .iter()
            .map(|cell| cell.symbol())
            .collect()
    }

    #[test]
    fn the_worst_comes_first_as_text_and_a_narrow_screen_keeps_what_matters() {
        let wide = screen(&top(), 160, 12);
        let narrow = screen(&top(), 46, 12);
        for shown in [&wide, &narrow] {
            let worst = shown.find(r"stuck\u{1b}[2J").unwrap();
            assert!(
                shown[worst..].contains("calm")
                    && shown.contains("stalled")
                    && shown.contains("1234")
            );
        }
        assert!(wide.contains("CATCH UP") && !narrow.contains("CATCH UP"));
        assert!(
            (0..8)
                .all(|size| screen(&top(), size, size).chars().count() == usize::from(size * size))
        );
    }

    #[test]
    fn keys_search_sort_and_show_help() {
        let top = &mut top();
        let mut after = |keys: &[KeyCode]| {
            assert!(keys.iter().all(|&key| press(top, key.into())));
            screen(top, 100, 14)
        };
        let typed = |text: &str| Vec::from_iter(text.chars().map(KeyCode::Char));
        let found = after(&typed("/STALL of-"));
        assert!(found.contains("1 of 2") && found.contains("stuck") && !found.contains("calm"));
        assert!(after(&typed("q")).contains("0 of 2"));
        after(&[KeyCode::Esc]);
        let by_name = after(&typed("sss"));
        assert!(
            by_name.contains("sorted by: name") && by_name.find("calm") < by_name.find("stuck")
        );
        assert!(after(&typed("?")).contains("This help"));
        assert!(after(&typed("x")).contains("calm"));
    }

    #[test]
    fn a_height_is_the_same_lag_in_every_row() {
        let bars = |lags: &[i64]| sparkline(&lags.iter().copied().map(Some).collect());
        assert_eq!(bars(&[0, 1, 9, 10, 5000, i64::MAX]).trim(), "▁▂▂▃▅█");
        assert_eq!(bars(&[1, 9]).trim(), "▂▂");
    }

    #[test]
    fn a_group_opens_into_its_partitions_and_closes_when_it_is_deleted() {
        let mut top = top();
        top.step(isize::MAX);
        top.open();
        assert!(screen(&top, 80, 12).contains("of-calm:0"));
        top.on_event(Event::GroupDeleted("calm".into()));
        assert!(screen(&top, 80, 12).contains("groups: 1  in trouble: 1"));
    }
}
