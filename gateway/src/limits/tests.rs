use std::sync::atomic::{AtomicU32, Ordering};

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

fn admit_from(limiter: &Limiter, peer: IpAddr, header: &str, now: Instant) -> Result<CallPermit, String> {
    limiter.admit(peer, Some(&header.parse().unwrap()), now).map_err(|status| status.message().to_owned())
}

/// Admits a call with a token that the services accept, from an address that has not been seen.
fn admit(limiter: &Limiter, header: &str, now: Instant) -> Result<CallPermit, String> {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let mut permit =
        admit_from(limiter, NEXT.fetch_add(1, Ordering::Relaxed).to_be_bytes().into(), header, now)?;
    permit.mark_authenticated();
    Ok(permit)
}

#[test]
fn calls_with_no_token_keep_no_new_token_out() {
    let limiter = limiter();
    let peer = [10, 0, 0, 1].into();
    let now = Instant::now();
    let _watches = [(); 2].map(|()| limiter.admit(peer, None, now).unwrap());
    assert!(limiter.admit(peer, None, now).is_err());
    admit_from(&limiter, peer, "Bearer new", now).unwrap();
}

#[test]
fn new_tokens_share_the_limits_of_their_network_and_hold_up_no_known_one() {
    let limiter = limiter();
    let now = Instant::now();
    let from = |peer: &str, token: &str| {
        admit_from(&limiter, peer.parse().unwrap(), &format!("Bearer {token}"), now)
    };
    let mut watch = from("2001:db8::1", "real").unwrap();
    watch.mark_authenticated();
    let open = ["a", "b"].map(|token| from("2001:db8::2", token).unwrap());
    drop(watch);
    let refusal = from("2001:db8::3", "c").err().unwrap();
    assert!(refusal.starts_with("the new tokens from one address may have 2 calls open"), "{refusal}");
    drop(open);
    from("2001:db8::3", "c").unwrap();
    for token in ["c", "d"] {
        let refusal = from("2001:db8::4", token).err().unwrap();
        assert_eq!(
            refusal,
            "the new tokens from one address may make 4 calls a second; call again in 250 ms"
        );
    }
    assert_eq!(limiter.usage.lock().callers.len(), 2, "only the network and the real token are remembered");
    assert!(from("2001:db8::4", "real").is_ok());
    assert!(from("2001:db8:0:1::4", "d").is_ok());
    // As a socket that serves both families reports two IPv4 peers.
    assert_ne!(
        network_of("::ffff:192.0.2.1".parse().unwrap()),
        network_of("::ffff:192.0.2.2".parse().unwrap())
    );
}

#[test]
fn a_caller_gets_a_burst_and_then_the_rate_and_the_hint_is_exact() {
    let limiter = limiter();
    let now = Instant::now();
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
    let limiter = limiter();
    let now = Instant::now();
    let open = [(); 2].map(|()| admit(&limiter, "Bearer a", now).unwrap());
    assert!(admit(&limiter, "Bearer a", now).err().unwrap().starts_with("a caller may have 2 calls open"));
    let _other = admit(&limiter, "Bearer b", now).unwrap();
    assert!(admit(&limiter, "Bearer c", now).err().unwrap().starts_with("the gateway has 3 calls open"));
    drop(open);
    assert!(admit(&limiter, "Bearer a", now).is_ok());
}

#[test]
fn a_flood_of_tokens_takes_bounded_memory_and_frees_nobodys_streams() {
    let limiter = limiter();
    let now = Instant::now();
    let _open = [(); 2].map(|()| admit(&limiter, "Bearer a", now).unwrap());
    for token in 0..4 * MAX_IDLE_CALLERS {
        admit(&limiter, &format!("Bearer {token}"), now).unwrap();
        assert!(limiter.usage.lock().callers.len() <= MAX_IDLE_CALLERS + 2 * 3);
    }
    assert!(admit(&limiter, "Bearer a", now).is_err());
}

#[test]
fn large_requests_share_a_budget_that_small_ones_do_not_need() {
    let limiter = limiter();
    let half = REQUEST_MEMORY / 2;
    let mut reservations = [limiter.reservation(), limiter.reservation()];
    for reservation in &mut reservations {
        reservation.grow(half / 2, half).and_then(|()| reservation.grow(half, half)).unwrap();
    }
    assert!(limiter.reservation().grow(SMALL_REQUEST + 1, 0).is_err());
    assert!(limiter.reservation().grow(SMALL_REQUEST, 0).is_ok());
    drop(reservations);
    assert!(limiter.reservation().grow(half, half).is_ok());
}
