//! How much each caller, and all of them together, may ask of one gateway.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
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
/// A caller who has been quiet may make this much time's calls at once.
const BURST: Duration = Duration::from_secs(1);
/// The hint where room comes back only when other calls end.
const WAIT_FOR_OTHERS: Duration = Duration::from_secs(1);
/// The most callers with no open call that are remembered.
const MAX_IDLE_CALLERS: usize = 10_000;
/// For all large requests together.
const REQUEST_MEMORY: usize = 128 << 20;
/// Requests up to this size take none of that memory, so uploads cannot crowd out reads.
const SMALL_REQUEST: usize = 16 << 10;

static REFUSALS: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("gateway_refusals", "Calls that were refused at a limit"));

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
    #[arg(long, value_name = "N", default_value_t = 17 << 20)]
    #[arg(value_parser = value_parser!(u32).range(1..=64 << 20))]
    max_request_bytes: u32,
}

/// A caller is a token, and is known here only by a keyed hash of it.
pub(crate) struct Limiter {
    limits: Limits,
    hasher: RandomState,
    usage: Arc<Mutex<Usage>>,
}

#[derive(Default)]
struct Usage {
    callers: HashMap<u64, Account>,
    open: u32,
    request_bytes: usize,
}

struct Account {
    open: u32,
    /// When the calls made so far will have been paid for, at the allowed rate.
    settled: Instant,
}

impl Limiter {
    pub(crate) fn new(limits: Limits) -> Self {
        // So that an alert sees the first refusal as a rise.
        for limit in ["rate", "caller_streams", "streams", "request_size", "request_memory"] {
            REFUSALS.get_or_create(&[("limit", limit)]).inc_by(0);
        }
        Self { limits, hasher: RandomState::new(), usage: Arc::default() }
    }

    /// All who have no `authorization` count as one caller. A refused call costs its caller nothing.
    pub(crate) fn admit(&self, authorization: Option<&HeaderValue>, now: Instant) -> Result<Pass, Status> {
        let Limits { max_calls_per_second: rate, max_streams_per_caller, max_streams, .. } = self.limits;
        // Without the scheme, each of whose spellings would be a new caller.
        let caller = self.hasher.hash_one(authorization.and_then(|it| it.as_bytes().get("Bearer ".len()..)));
        let mut usage = self.usage.lock();
        if usage.open >= max_streams {
            let reason = format!("the gateway has {max_streams} calls open");
            return Err(refuse("streams", &reason, Some(WAIT_FOR_OTHERS)));
        }
        usage.forget_idle_callers(now);
        let account = usage.callers.entry(caller).or_insert(Account { open: 0, settled: now });
        if account.open >= max_streams_per_caller {
            let reason = format!("a caller may have {max_streams_per_caller} calls open");
            return Err(refuse("caller_streams", &reason, Some(WAIT_FOR_OTHERS)));
        }
        let settled = account.settled.max(now) + Duration::from_secs(1) / rate;
        if settled > now + BURST {
            let reason = format!("a caller may make {rate} calls a second");
            return Err(refuse("rate", &reason, Some(settled - (now + BURST))));
        }
        *account = Account { open: account.open + 1, settled };
        usage.open += 1;
        Ok(Pass { caller, usage: self.usage.clone() })
    }

    pub(crate) fn room(&self) -> Room<'_> {
        Room { limiter: self, taken: 0 }
    }
}

impl Usage {
    /// Each sweep frees half the table or more, so a flood of new tokens costs little for each.
    fn forget_idle_callers(&mut self, now: Instant) {
        let idle = |usage: &Self| usage.callers.len().saturating_sub(usage.open as usize);
        if idle(self) < MAX_IDLE_CALLERS {
            return;
        }
        self.callers.retain(|_, account| account.open > 0 || account.settled > now);
        if idle(self) > MAX_IDLE_CALLERS / 2 {
            // Forgiving one burst is better than turning a newcomer away.
            self.callers.retain(|_, account| account.open > 0);
        }
    }
}

/// Counts as one open call until it is dropped.
pub(crate) struct Pass {
    caller: u64,
    usage: Arc<Mutex<Usage>>,
}

impl Pass {
    /// The call stays open for as long as its answer does.
    pub(crate) fn held_by(self, answer: Response<Body>) -> Response<Body> {
        answer.map(|body| {
            Body::new(body.map_err(move |error| {
                let _held = &self;
                error
            }))
        })
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        let mut usage = self.usage.lock();
        usage.open -= 1;
        usage.callers.entry(self.caller).and_modify(|account| account.open -= 1);
    }
}

/// The memory that one request takes, until this is dropped.
pub(crate) struct Room<'a> {
    limiter: &'a Limiter,
    taken: usize,
}

impl Room<'_> {
    /// A request is refused by the length that it announces, but pays only for what has arrived.
    pub(crate) fn fit(&mut self, arrived: usize, announced: usize) -> Result<(), Status> {
        let limit = self.limiter.limits.max_request_bytes;
        if arrived.max(announced) > limit as usize {
            return Err(refuse("request_size", &format!("a request may have at most {limit} bytes"), None));
        }
        if arrived > SMALL_REQUEST {
            let mut usage = self.limiter.usage.lock();
            let total = usage.request_bytes - self.taken + arrived;
            if total > REQUEST_MEMORY {
                let reason = "the gateway is receiving too many large requests";
                return Err(refuse("request_memory", reason, Some(WAIT_FOR_OTHERS)));
            }
            (usage.request_bytes, self.taken) = (total, arrived);
        }
        Ok(())
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        if self.taken > 0 {
            self.limiter.usage.lock().request_bytes -= self.taken;
        }
    }
}

/// With no `wait`, the same call can never succeed.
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
mod tests {
    use super::*;

    fn limiter() -> Limiter {
        let max_request_bytes = 64 << 20;
        Limiter::new(Limits {
            max_calls_per_second: 4,
            max_streams_per_caller: 2,
            max_streams: 3,
            max_request_bytes,
        })
    }

    fn admit(limiter: &Limiter, header: &str, now: Instant) -> Result<Pass, String> {
        limiter.admit(Some(&header.parse().unwrap()), now).map_err(|status| status.message().to_owned())
    }

    #[test]
    fn a_caller_gets_a_burst_and_then_the_rate_and_the_hint_is_exact() {
        let (limiter, now) = (limiter(), Instant::now());
        let after = |millis| now + Duration::from_millis(millis);
        for _ in 0..4 {
            admit(&limiter, "Bearer a", now).unwrap();
        }
        let refusal = admit(&limiter, "bEARER a", after(100)).err().unwrap();
        assert_eq!(refusal, "a caller may make 4 calls a second; call again in 150 ms");
        assert!(admit(&limiter, "Bearer b", after(100)).is_ok());
        assert!(admit(&limiter, "Bearer a", after(249)).is_err());
        assert!(admit(&limiter, "Bearer a", after(250)).is_ok());
        assert!(admit(&limiter, "Bearer a", after(250)).is_err());
    }

    #[test]
    fn open_calls_are_limited_for_each_caller_and_for_all() {
        let (limiter, now) = (limiter(), Instant::now());
        let open = [(); 2].map(|()| admit(&limiter, "Bearer a", now).unwrap());
        assert!(
            admit(&limiter, "Bearer a", now).err().unwrap().starts_with("a caller may have 2 calls open")
        );
        let _other = admit(&limiter, "Bearer b", now).unwrap();
        assert!(admit(&limiter, "Bearer c", now).err().unwrap().starts_with("the gateway has 3 calls open"));
        drop(open);
        assert!(admit(&limiter, "Bearer a", now).is_ok());
    }

    #[test]
    fn a_flood_of_tokens_takes_bounded_memory_and_frees_nobodys_streams() {
        let (limiter, now) = (limiter(), Instant::now());
        let _open = [(); 2].map(|()| admit(&limiter, "Bearer a", now).unwrap());
        for token in 0..4 * MAX_IDLE_CALLERS {
            admit(&limiter, &format!("Bearer {token}"), now).unwrap();
            assert!(limiter.usage.lock().callers.len() <= MAX_IDLE_CALLERS + 3);
        }
        assert!(admit(&limiter, "Bearer a", now).is_err());
    }

    #[test]
    fn large_requests_share_a_budget_that_small_ones_do_not_need() {
        let (limiter, half) = (limiter(), REQUEST_MEMORY / 2);
        let mut rooms = [limiter.room(), limiter.room()];
        for room in &mut rooms {
            room.fit(half / 2, half).and_then(|()| room.fit(half, half)).unwrap();
        }
        assert!(limiter.room().fit(SMALL_REQUEST + 1, 0).is_err());
        assert!(limiter.room().fit(SMALL_REQUEST, 0).is_ok());
        drop(rooms);
        assert!(limiter.room().fit(half, half).is_ok());
    }
}
