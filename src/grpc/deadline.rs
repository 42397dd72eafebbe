//! When a call must answer, so that its caller hears the real cause and not just a timeout.

use std::time::Duration;

use tokio::time::Instant;
use tonic::Request;

/// A little before the caller's own deadline, and within `most`.
pub fn deadline<T>(request: &Request<T>, most: Duration) -> Instant {
    let header = request.metadata().get("grpc-timeout");
    let allowed = header.and_then(|it| parse(it.to_str().ok()?));
    let early = |allowed: Duration| allowed - (allowed / 5).min(Duration::from_millis(500));
    Instant::now() + allowed.map_or(most, early).min(most)
}

/// tonic reads this header too, but keeps its parser to itself.
fn parse(timeout: &str) -> Option<Duration> {
    let (count, unit) = timeout.split_at_checked(timeout.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}
