//! Enforces the caller's `grpc-timeout` over the whole call, and not only until the response begins.

use std::convert::Infallible;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use http_body::Body as _;
use tokio::time::Instant;
use tonic::Status;
use tonic::body::Body;

use crate::intercept;

const HEADER: HeaderName = HeaderName::from_static("grpc-timeout");
/// The header holds at most eight digits.
const MAX_COUNT: u32 = 99_999_999;
const UNITS: [(char, Duration); 6] = [
    ('n', Duration::from_nanos(1)),
    ('u', Duration::from_micros(1)),
    ('m', Duration::from_millis(1)),
    ('S', Duration::from_secs(1)),
    ('M', Duration::from_secs(60)),
    ('H', Duration::from_secs(3600)),
];

/// When the caller stops waiting.
#[derive(Clone, Copy, Debug)]
pub struct Deadline(Instant);

impl Deadline {
    /// Counted from now. A malformed header counts as none.
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        Instant::now().checked_add(parse_timeout(headers.get(HEADER)?.to_str().ok()?)?).map(Self)
    }

    /// Sets `grpc-timeout` to the time that is left.
    pub fn write_to(self, headers: &mut HeaderMap) {
        let left = format_timeout(self.0.saturating_duration_since(Instant::now()));
        if let Some(Ok(left)) = left.map(HeaderValue::try_from) {
            headers.insert(HEADER, left);
        }
    }
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = UNITS.iter().find_map(|&(letter, unit)| Some((text.strip_suffix(letter)?, unit)))?;
    Some(unit * count.parse().ok().filter(|&count: &u32| count <= MAX_COUNT)?)
}

/// Formats a `grpc-timeout` value in the finest unit that fits, rounded up.
fn format_timeout(time: Duration) -> Option<String> {
    UNITS.iter().find_map(|(letter, unit)| {
        let count = time.as_nanos().div_ceil(unit.as_nanos());
        (count <= MAX_COUNT.into()).then(|| format!("{count}{letter}"))
    })
}

/// At the deadline, drops `handling` or the response body, and ends the call with DEADLINE_EXCEEDED.
pub(crate) async fn enforce(
    deadline: Option<Deadline>,
    handling: impl Future<Output = Result<Response<Body>, Infallible>>,
) -> Result<Response<Body>, Infallible> {
    let Some(Deadline(deadline)) = deadline else { return handling.await };
    let mut expiry = Box::pin(tokio::time::sleep_until(deadline));
    let response = tokio::select! {
        biased;
        () = &mut expiry => return Ok(exceeded().into_http()),
        response = handling => response?,
    };
    Ok(response.map(|body| {
        intercept(body, move |body, context| {
            match !body.is_end_stream() && expiry.poll_unpin(context).is_ready() {
                true => Poll::Ready(Some(Err(exceeded()))),
                false => body.poll_frame(context),
            }
        })
    }))
}

fn exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline has passed")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timeout_survives_the_trip_in_at_most_eight_digits() {
        for (sent, passed_on) in [
            ("0m", "0n"),
            ("5m", "5000000n"),
            ("3S", "3000000u"),
            ("2H", "7200000m"),
            ("99999999H", "99999999H"),
        ] {
            assert_eq!(format_timeout(parse_timeout(sent).unwrap()).unwrap(), passed_on);
        }
        for malformed in ["", "S", "5", "5s", "-1S", "1.5S", "100000000S", "5é"] {
            assert_eq!(parse_timeout(malformed), None, "{malformed}");
        }
    }
}
