//! How much each caller, and all of them together, may ask of one gateway.

use std::collections::hash_map::{Entry, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use clap::value_parser;
use http::{HeaderValue, Response};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use tonic::body::Body;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, StatusExt};
use windrose_telemetry::metrics;

/// gRPC's own hint, which clients with a retry policy obey. A negative one means: do not retry.
pub(crate) const PUSHBACK_HEADER: &str = "grpc-retry-pushback-ms";
/// The size of each caller's token bucket, as the time that it takes to fill at the allowed rate.
const BURST_WINDOW: Duration = Duration::from_secs(1);
/// The retry delay to suggest when capacity frees up only as other calls end.
const CAPACITY_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The most callers with no open call that are remembered.
const MAX_IDLE_CALLERS: usize = 10_000;
/// The memory for all large requests together.
const REQUEST_MEMORY: usize = 128 << 20;
/// Requests up to this size take none of that memory, so uploads cannot crowd out reads.
const SMALL_REQUEST: usize = 16 << 10;

static REFUSALS: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("gateway_refusals", "Calls that were refused at a limit"));

/// The flags that set the limits.
#[derive(Clone, Copy, Debug, clap::Args)]
pub(crate) struct Limits {
    /// The calls that one token may begin in a second
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    max_calls_per_second: u32,
    /// The calls, watches included, that one token may have open
    #[arg(long, value_name = "N", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    max_streams_per_caller: u32,
    /// The calls that all callers together may have open
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = value_parser!(u32).range(1..=30_000))]
    max_streams: u32,
    /// The size of the largest request message
    #[arg(long, value_name = "N", default_value_t = 65 << 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=128 << 20))]
    max_request_bytes: u32,
}

/// Enforces the [`Limits`]. A caller is a token, and is known here only by a keyed hash of the token.
///
/// Anyone can make up tokens. So until a service has accepted one, its calls also count against the
/// address that they come from, which has the limits of one caller.
pub(crate) struct Limiter {
    limits: Limits,
    hasher: RandomState,
    usage: Arc<Mutex<TotalUsage>>,
}

/// What all callers are using at the moment.
#[derive(Default)]
struct TotalUsage {
    /// Keyed by the hash of a token or of an address.
    callers: HashMap<u64, CallerUsage>,
    open: u32,
    request_bytes: usize,
}

/// What one token or one address is using.
struct CallerUsage {
    open: u32,
    /// When the caller's token bucket is full again, after the calls that it has made so far.
    bucket_full_at: Instant,
    /// True for an address, and for a token that a service has accepted. Any other token is forgotten with its last
    /// open call.
    is_known: bool,
}

impl Limiter {
    pub(crate) fn new(limits: Limits) -> Self {
        // So that an alert sees the first refusal as a rise.
        for limit in ["rate", "caller_streams", "streams", "request_size", "request_memory"] {
            REFUSALS.get_or_create(&[("limit", limit)]).inc_by(0);
        }
        Self { limits, hasher: RandomState::new(), usage: Arc::default() }
    }

    /// A refused call costs its caller nothing.
    pub(crate) fn admit(
        &self,
        peer: IpAddr,
        authorization: Option<&HeaderValue>,
        now: Instant,
    ) -> Result<CallPermit, Status> {
        let Limits { max_calls_per_second: rate, max_streams_per_caller, max_streams, .. } = self.limits;
        // The scheme is left out of the hash, or each of its spellings would count as a new caller.
        let token =
            authorization.map(|header| self.hasher.hash_one(header.as_bytes().get("Bearer ".len()..)));
        let mut usage = self.usage.lock();
        if usage.open >= max_streams {
            let reason = format!("the gateway has {max_streams} calls open");
            return Err(refuse("streams", &reason, Some(CAPACITY_RETRY_DELAY)));
        }
        usage.forget_idle_callers(now);
        let is_known = token
            .and_then(|token| usage.callers.get(&token))
            .is_some_and(|caller_usage| caller_usage.is_known);
        // Calls with no token are counted apart, or health watches that never end would keep new tokens out.
        let address = (!is_known).then(|| self.hasher.hash_one((network_of(peer), token.is_some())));
        let cost = Duration::from_secs(1) / rate;
        for (caller, who) in [(token, "a caller"), (address, "the new tokens from one address")] {
            let Some(caller_usage) = caller.and_then(|key| usage.callers.get(&key)) else { continue };
            if caller_usage.open >= max_streams_per_caller {
                let reason = format!("{who} may have {max_streams_per_caller} calls open");
                return Err(refuse("caller_streams", &reason, Some(CAPACITY_RETRY_DELAY)));
            }
            if caller_usage.bucket_full_at + cost > now + BURST_WINDOW {
                let reason = format!("{who} may make {rate} calls a second");
                return Err(refuse(
                    "rate",
                    &reason,
                    Some(caller_usage.bucket_full_at + cost - (now + BURST_WINDOW)),
                ));
            }
        }
        for (caller, is_known) in [(token, false), (address, true)] {
            let Some(caller) = caller else { continue };
            let caller_usage =
                usage.callers.entry(caller).or_insert(CallerUsage { open: 0, bucket_full_at: now, is_known });
            (caller_usage.open, caller_usage.bucket_full_at) =
                (caller_usage.open + 1, caller_usage.bucket_full_at.max(now) + cost);
        }
        usage.open += 1;
        Ok(CallPermit { token, address, usage: self.usage.clone() })
    }

    pub(crate) fn reservation(&self) -> MemoryReservation<'_> {
        MemoryReservation { limiter: self, reserved: 0 }
    }
}

/// An IPv6 peer counts by its /64, since whoever has one address has the whole prefix.
fn network_of(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        IpAddr::V6(address) => IpAddr::V6((address.to_bits() >> 64 << 64).into()),
        address => address,
    }
}

impl TotalUsage {
    fn close_call_of(&mut self, caller: Option<u64>) {
        if let Some(Entry::Occupied(mut caller_usage)) = caller.map(|key| self.callers.entry(key)) {
            caller_usage.get_mut().open -= 1;
            if caller_usage.get().open == 0 && !caller_usage.get().is_known {
                caller_usage.remove();
            }
        }
    }

    /// Each sweep frees half the table or more, so a flood of new tokens costs little for each.
    fn forget_idle_callers(&mut self, now: Instant) {
        // An open call holds up to two entries: its token's and its address's.
        let idle = |usage: &Self| usage.callers.len().saturating_sub(2 * usage.open as usize);
        if idle(self) < MAX_IDLE_CALLERS {
            return;
        }
        self.callers.retain(|_, caller_usage| caller_usage.open > 0 || caller_usage.bucket_full_at > now);
        if idle(self) > MAX_IDLE_CALLERS / 2 {
            // Resetting some callers' rate limits is better than refusing a new caller.
            self.callers.retain(|_, caller_usage| caller_usage.open > 0);
        }
    }
}

/// An admitted call, which counts as open until this is dropped.
pub(crate) struct CallPermit {
    token: Option<u64>,
    address: Option<u64>,
    usage: Arc<Mutex<TotalUsage>>,
}

impl CallPermit {
    /// Notes that a service has accepted the token, whose calls no longer count against its address.
    pub(crate) fn mark_authenticated(&mut self) {
        if let (Some(token), Some(_)) = (self.token, self.address) {
            let mut usage = self.usage.lock();
            usage.callers.entry(token).and_modify(|caller_usage| caller_usage.is_known = true);
            usage.close_call_of(self.address.take());
        }
    }

    /// Keeps the call counted as open until the response's body is dropped.
    pub(crate) fn attach_to(self, response: Response<Body>) -> Response<Body> {
        response.map(|body| {
            Body::new(body.map_err(move |error| {
                let _permit = &self;
                error
            }))
        })
    }
}

impl Drop for CallPermit {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.open -= 1;
        usage.close_call_of(self.token);
        usage.close_call_of(self.address);
    }
}

/// The memory that one buffered request takes, which is released when this is dropped.
pub(crate) struct MemoryReservation<'a> {
    limiter: &'a Limiter,
    reserved: usize,
}

impl MemoryReservation<'_> {
    /// Checks the size limit against the length that the request announces, but reserves only what has arrived.
    pub(crate) fn grow(&mut self, arrived: usize, announced: usize) -> Result<(), Status> {
        let limit = self.limiter.limits.max_request_bytes;
        if arrived.max(announced) > limit as usize {
            return Err(refuse("request_size", &format!("a request may have at most {limit} bytes"), None));
        }
        if arrived > SMALL_REQUEST {
            let mut usage = self.limiter.usage.lock();
            let total = usage.request_bytes - self.reserved + arrived;
            if total > REQUEST_MEMORY {
                let reason = "the gateway is receiving too many large requests";
                return Err(refuse("request_memory", reason, Some(CAPACITY_RETRY_DELAY)));
            }
            usage.request_bytes = total;
            self.reserved = arrived;
        }
        Ok(())
    }
}

impl Drop for MemoryReservation<'_> {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.limiter.usage.lock().request_bytes -= self.reserved;
        }
    }
}

/// Counts a refusal, and builds its RESOURCE_EXHAUSTED status. With no `wait`, a retry can never succeed.
fn refuse(limit: &'static str, reason: &str, wait: Option<Duration>) -> Status {
    REFUSALS.get_or_create(&[("limit", limit)]).inc();
    let millis = wait.and_then(|wait| i32::try_from(wait.as_nanos().div_ceil(1_000_000)).ok());
    let mut status = match millis {
        Some(millis) => Status::with_error_details(
            Code::ResourceExhausted,
            format!("{reason}; call again in {millis} ms"),
            ErrorDetails::with_retry_info(wait),
        ),
        None => Status::resource_exhausted(reason),
    };
    status.metadata_mut().insert(PUSHBACK_HEADER, millis.unwrap_or(-1).into());
    status
}

#[cfg(test)]
mod tests;
