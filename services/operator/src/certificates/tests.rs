use super::*;

fn day(number: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + number * 24 * 60 * 60).unwrap()
}

fn hosts() -> Vec<String> {
    ["a.svc", "192.0.2.1", "2001:DB8:0::1"].map(String::from).to_vec()
}

#[test]
fn for_three_years_every_certificate_is_valid_and_trusted_by_the_bundle_before() {
    let mut ca = None;
    let mut trusted = String::new();
    let mut leaf = None;
    let mut signers = BTreeSet::new();
    let mut leaves = BTreeSet::new();
    // Steps of 73 hours land on the day that a signer is replaced with certificates of every age.
    for step in 0..360 {
        let now = day(0) + SignedDuration::from_hours(73 * step);
        let current = ensure_signer(ca, now).unwrap();
        let earlier = trusted;
        trusted = bundle(&current, &earlier, now);
        assert!(
            trusted.as_bytes().starts_with(&current.certificate) && trusted.matches("BEGIN").count() <= 2
        );
        let served = ensure_serving_cert(leaf, &hosts(), &current, &trusted, now).unwrap();
        let info = CertificateInfo::of_pair(&served).unwrap();
        assert!(info.not_before <= now && now < info.not_after);
        let known = pem::parse_many(&earlier).unwrap();
        assert!(
            step == 0
                || known
                    .iter()
                    .any(|block| CertificateInfo::of(block.contents()).unwrap().subject == info.issuer)
        );
        signers.insert(current.key.clone());
        leaves.insert(served.key.clone());
        ca = Some(current);
        leaf = Some(served);
    }
    assert_eq!(signers.len(), 4);
    assert!((40..=46).contains(&leaves.len()), "{}", leaves.len());
}

#[test]
fn a_certificate_is_replaced_only_for_a_reason() {
    let ca = ensure_signer(None, day(0)).unwrap();
    let other = ensure_signer(None, day(0)).unwrap();
    let own = bundle(&ca, "", day(0));
    let others = bundle(&other, "not PEM", day(0));
    let leaf = ensure_serving_cert(None, &hosts(), &ca, &own, day(0)).unwrap();
    let fresh = ensure_signer(None, day(25)).unwrap();
    let mismatched = CertAndKey { key: ca.key.clone(), ..leaf.clone() };
    let both = bundle(&fresh, &own, day(25));
    let known = ensure_signer(None, day(20)).unwrap();
    let all = bundle(&known, &own, day(20));
    for (why, stored, hosts, signer, bundle, now, stays) in [
        ("young", &leaf, &hosts()[..], &ca, &own, 23, true),
        ("old", &leaf, &hosts()[..], &ca, &own, 24, false),
        ("old, but the signer is not known yet", &leaf, &hosts()[..], &fresh, &both, 25, true),
        ("old, but agents may not have the signer", &leaf, &hosts()[..], &fresh, &both, 28, true),
        ("in its last day", &leaf, &hosts()[..], &fresh, &both, 29, false),
        ("old, and the signer is known", &leaf, &hosts()[..], &known, &all, 25, false),
        ("other names", &leaf, &hosts()[..1], &ca, &own, 1, false),
        ("its issuer has left", &leaf, &hosts()[..], &other, &others, 1, false),
        ("another key", &mismatched, &hosts()[..], &ca, &own, 1, false),
    ] {
        assert_eq!(
            ensure_serving_cert(Some(stored.clone()), hosts, signer, bundle, day(now)).unwrap() == *stored,
            stays,
            "{why}"
        );
    }
    assert!(ensure_signer(Some(leaf.clone()), day(1)).unwrap() != leaf, "only a CA can sign");
}

#[test]
fn a_signer_lasts_a_year_and_a_certificate_a_month() {
    let ca = ensure_signer(None, day(0)).unwrap();
    let leaf = ensure_serving_cert(None, &hosts(), &ca, "", day(0)).unwrap();
    let [ca, leaf] = [ca, leaf].map(|pair| CertificateInfo::of_pair(&pair).unwrap());
    assert_eq!([ca.not_after, leaf.not_after], [day(365), day(30)]);
    assert!(String::from_utf8_lossy(&ca.subject.0).contains("cluster-manager-webhook@1800000000"));
}

#[test]
fn no_certificate_outlasts_its_signer_and_a_bundle_drops_what_has_expired_or_repeats() {
    let old = ensure_signer(None, day(0)).unwrap();
    let new = ensure_signer(None, day(300)).unwrap();
    let late = ensure_serving_cert(None, &hosts(), &old, "", day(350)).unwrap();
    assert_eq!(CertificateInfo::of_pair(&late).unwrap().not_after, day(365));

    let stored = bundle(&new, &bundle(&old, "", day(0)), day(300)).repeat(2);
    assert_eq!(bundle(&new, &stored, day(364)).as_bytes(), [&new.certificate[..], &old.certificate].concat());
    assert_eq!(bundle(&new, &stored, day(365)).as_bytes(), new.certificate);
}

#[test]
fn what_cannot_be_read_is_replaced() {
    let junk = CertAndKey { certificate: "junk".into(), key: "junk".into() };
    let ca = ensure_signer(Some(junk.clone()), day(0)).unwrap();
    let leaf = ensure_serving_cert(Some(junk), &hosts(), &ca, &bundle(&ca, "", day(0)), day(0)).unwrap();
    assert_eq!(
        CertificateInfo::of_pair(&leaf).unwrap().issuer,
        CertificateInfo::of_pair(&ca).unwrap().subject
    );
}

#[test]
fn every_key_is_of_the_kind_that_makes_handshakes_cheap() {
    let ca = ensure_signer(None, day(0)).unwrap();
    let leaf = ensure_serving_cert(None, &hosts(), &ca, &bundle(&ca, "", day(0)), day(0)).unwrap();
    for pair in [ca, leaf] {
        let key = KeyPair::from_pem(str::from_utf8(&pair.key).unwrap()).unwrap();
        assert_eq!(key.algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    }
}

#[test]
fn a_client_that_knows_only_the_first_signer_trusts_the_gateway_after_each_rotation() {
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};

    let read = |pem: &[u8]| CertificateDer::pem_slice_iter(pem).map(Result::unwrap).collect::<Vec<_>>();
    let mut current = ensure_signer(None, day(0)).unwrap();
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(read(&current.certificate));
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let crypto = rustls::crypto::ring::default_provider();
    let client = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto.into()).build().unwrap();
    let trusts = |signer: &CertAndKey, chain: &[u8], now: Timestamp| {
        let leaf = read(&ensure_serving_cert(None, &hosts(), signer, "", now).unwrap().certificate).remove(0);
        let time = UnixTime::since_unix_epoch(now.as_duration().unsigned_abs());
        client.verify_server_cert(&leaf, &read(chain), &"a.svc".try_into().unwrap(), &[], time).is_ok()
    };
    let mut links = Vec::new();
    for now in (1..=5).map(|rotation| day(293 * rotation)) {
        let next = ensure_signer(Some(current.clone()), now).unwrap();
        links = chain(Some(&current), &next, &links, now).unwrap();
        assert!(!trusts(&next, &[], now) && trusts(&next, &links, now), "{now}");
        assert_eq!(chain(Some(&next), &next, &links, now).unwrap(), links);
        current = next;
    }
    assert!(chain(None, &ensure_signer(None, day(1500)).unwrap(), &links, day(1500)).unwrap().is_empty());
}
