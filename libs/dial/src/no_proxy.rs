//! Which servers the proxy of the environment is not used for.

use std::net::IpAddr;

use ipnet::IpNet;

/// Whether a URL's host is this machine.
pub fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || ip_address(host).is_some_and(|address| address.is_loopback())
}

/// Whether `host` is on loopback, or in `list`, the value of `NO_PROXY`. An entry that makes no sense matches nothing.
pub(crate) fn is_exempt(list: &str, host: &str, port: u16) -> bool {
    let host = host.to_ascii_lowercase();
    is_loopback(&host) || list.to_ascii_lowercase().split(',').any(|entry| matches(entry.trim(), &host, port))
}

fn matches(entry: &str, host: &str, port: u16) -> bool {
    let address = ip_address(host);
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    let name = match entry.rsplit_once(':').filter(|_| ip_address(entry).is_none()) {
        Some((name, only_port)) if only_port.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    match name.strip_prefix("*.").or(name.strip_prefix('.')) {
        _ if name == "*" => true,
        _ if address.is_some() => ip_address(name) == address,
        Some(domain) => is_subdomain(host, domain),
        None => host == name || is_subdomain(host, name),
    }
}

fn is_subdomain(host: &str, domain: &str) -> bool {
    !domain.is_empty() && host.strip_suffix(domain).is_some_and(|front| front.ends_with('.'))
}

fn ip_address(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_means_what_it_means_to_kubectl() {
        for (list, host, expected) in [
            ("", "localhost", true),
            ("", "127.0.0.2", true),
            ("", "[::1]", true),
            ("", "hub.example", false),
            (",", "hub.example.", false),
            ("*", "192.0.2.1", true),
            ("other, *", "hub.example", true),
            ("hub.example", "hub.example", true),
            ("HUB.example,", "api.hub.EXAMPLE", true),
            ("hub.example", "github.example", false),
            (".hub.example", "hub.example", false),
            (".hub.example", "api.hub.example", true),
            ("*.hub.example", "api.hub.example", true),
            ("hub.example:6443", "hub.example", true),
            ("hub.example:443", "hub.example", false),
            ("<local>,192.0.2.0/24", "192.0.2.7", true),
            ("192.0.2.0/24", "198.51.100.7", false),
            ("192.0.2.7:6443", "192.0.2.7", true),
            ("2.7", "192.0.2.7", false),
            ("2001:db8::1", "[2001:db8:0::1]", true),
            ("[2001:db8::1]:6443", "[2001:db8::1]", true),
            ("2001:db8::/32", "[2001:db8::1]", true),
        ] {
            assert_eq!(is_exempt(list, host, 6443), expected, "{host} with NO_PROXY={list}");
        }
    }
}
