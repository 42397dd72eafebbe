//! When a call must answer, so that its caller hears the real cause and not just a timeout.

use std::time::Duration;

use axum::http::HeaderMap;
use tokio::time::Instant;
use tonic::Request;

/// A little before the caller's own deadline, and within `most`.
pub fn deadline<T>(request: &Request<T>, most: Duration) -> Instant {
    let allowed = requested_timeout(request.metadata().as_ref());
    let early = |allowed: Duration| allowed - (allowed / 5).min(Duration::from_millis(500));
    Instant::now() + allowed.map_or(most, early).min(most)
}

/// tonic reads this header too, but keeps its parser to itself.
pub fn requested_timeout(headers: &HeaderMap) -> Option<Duration> {
    let timeout = headers.get("grpc-timeout")?.to_str().ok()?;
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
