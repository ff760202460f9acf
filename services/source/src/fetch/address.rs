//! Decides which addresses a source may be at. A team must not reach the hub's own network through a fetch.

use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;

/// The networks that are not on the public internet. Every cluster's pods and Services, and every cloud's metadata
/// service, are in one of them, or at Azure's one public address for that.
static NOT_PUBLIC: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let networks = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
                    192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 224.0.0.0/3 ::/3 2001::/23 2002::/16 4000::/2 8000::/1";
    networks.split_whitespace().filter_map(|network| network.parse().ok()).collect()
});

/// The host's addresses, if they all pass. Connect only to these, since a second lookup could give others.
pub(super) async fn resolve(
    host: &str,
    is_encrypted: bool,
    allowed: &[IpNet],
) -> Result<Vec<IpAddr>, String> {
    let found =
        tokio::net::lookup_host((host, 0)).await.map_err(|error| format!("cannot find {host}: {error}"))?;
    let addresses: Vec<_> = found.map(|address| address.ip()).collect();
    check(host, &addresses, is_encrypted, allowed).map(|()| addresses)
}

/// Checks every address that a host has, since the connection may go to any of them. Without `is_encrypted`, anyone on
/// the way could change what clusters run, so the public internet is refused too.
fn check(host: &str, addresses: &[IpAddr], is_encrypted: bool, allowed: &[IpNet]) -> Result<(), String> {
    let is_in =
        |networks: &[IpNet], address: &IpAddr| networks.iter().any(|network| network.contains(address));
    for address in addresses.iter().map(IpAddr::to_canonical).filter(|address| !is_in(allowed, address)) {
        if is_in(&NOT_PUBLIC, &address) {
            return Err(format!(
                "{host} is at {address}, which is not public; an administrator can add its network to the source \
                 service's allowed networks"
            ));
        }
        if !is_encrypted {
            return Err(format!("{host} is on the public internet, so use https or ssh"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_public_and_allowed_addresses_pass() {
        let allowed = ["10.1.0.0/16".parse().unwrap()];
        for (addresses, is_encrypted, expected) in [
            ("203.0.113.7 2001:db8::7", true, ""),
            ("10.1.2.3 ::ffff:10.1.2.3", false, ""),
            ("203.0.113.7", false, "use https"),
            ("203.0.113.7 10.2.0.1", true, "at 10.2.0.1"),
            ("::ffff:127.0.0.1", true, "at 127.0.0.1"),
        ] {
            let addresses: Vec<_> = addresses.split(' ').map(|address| address.parse().unwrap()).collect();
            let problem = check("git", &addresses, is_encrypted, &allowed).err().unwrap_or_default();
            assert!(problem.contains(expected) && problem.is_empty() == expected.is_empty(), "{problem}");
        }
        let refused = "0.0.0.0 127.9.9.9 169.254.169.254 172.31.0.1 192.168.0.1 100.100.100.200 255.255.255.255 :: ::1 \
                       fe80::1 fd00:ec2::254 64:ff9b::a00:1 2002:a00:1:: ff02::1";
        for address in refused.split_whitespace() {
            check("git", &[address.parse().unwrap()], true, &allowed).unwrap_err();
        }
    }
}
