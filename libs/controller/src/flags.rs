//! Flags and value parsers that several processes share.

use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::ensure;

use crate::RateLimit;

const DEFAULT_QPS: f64 = 50.0;
const DEFAULT_BURST: NonZeroU32 = NonZeroU32::new(100).unwrap();

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct RateLimitOptions {
    /// Requests a second to the Kubernetes API [default: no limit, or 50 with a burst]
    #[arg(long, value_name = "RATE", value_parser = parse_qps)]
    pub kube_api_qps: Option<f64>,
    /// Requests at once to the Kubernetes API [default: no limit, or 100 with a rate]
    #[arg(long, value_name = "N")]
    pub kube_api_burst: Option<NonZeroU32>,
}

impl RateLimitOptions {
    /// `None` if neither flag is given.
    pub fn limit(self) -> Option<RateLimit> {
        (self.kube_api_qps.is_some() || self.kube_api_burst.is_some()).then(|| self.limit_or_default())
    }

    pub fn limit_or_default(self) -> RateLimit {
        let interval = Duration::from_secs(1).div_f64(self.kube_api_qps.unwrap_or(DEFAULT_QPS));
        RateLimit::new(interval, self.kube_api_burst.unwrap_or(DEFAULT_BURST))
    }
}

/// Parses a number of requests a second.
pub fn parse_qps(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| *rate >= 0.01).ok_or("expected a number of at least 0.01")
}

/// Parses a duration that is safe to set a timer to.
pub fn parse_period(text: &str) -> anyhow::Result<Duration> {
    let period = humantime::parse_duration(text)?;
    ensure!(!period.is_zero() && period <= Duration::from_hours(24), "must be above 0 and at most 24h");
    Ok(period)
}
