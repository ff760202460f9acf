//! Kubernetes' IP addresses and CIDRs.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{BOOL, Call, Function, INT, function, method};
use crate::Result;
use crate::cel::value::Value;

const IP: Option<&str> = Some("net.IP");
const CIDR: Option<&str> = Some("net.CIDR");

pub(super) const FUNCTIONS: &[Function] = &[
    function("ip", 1..=1, IP, |call| parse_ip_at(call, 0).map(Value::Ip)),
    function("isIP", 1..=1, BOOL, |call| Ok(parse_ip(call.string(0)?).is_some().into())),
    function("ip.isCanonical", 1..=1, BOOL, |call| {
        Ok((parse_ip_at(call, 0)?.to_string() == call.string(0)?).into())
    }),
    method("family", 0..=0, INT, |call| Ok(Value::Int(if ip(call)?.is_ipv4() { 4 } else { 6 }))),
    method("isUnspecified", 0..=0, BOOL, |call| Ok(ip(call)?.is_unspecified().into())),
    method("isLoopback", 0..=0, BOOL, |call| Ok(ip(call)?.is_loopback().into())),
    method("isLinkLocalMulticast", 0..=0, BOOL, |call| Ok(is_link_local_multicast(ip(call)?).into())),
    method("isLinkLocalUnicast", 0..=0, BOOL, |call| Ok(is_link_local_unicast(ip(call)?).into())),
    method("isGlobalUnicast", 0..=0, BOOL, |call| Ok(is_global_unicast(ip(call)?).into())),
    function("cidr", 1..=1, CIDR, |call| parse_cidr_at(call, 0).map(Value::Cidr)),
    function("isCIDR", 1..=1, BOOL, |call| Ok(parse_cidr(call.string(0)?).is_some().into())),
    method("containsIP", 1..=1, BOOL, |call| {
        let address = match call.value(1)? {
            Value::Ip(address) => *address,
            _ => parse_ip_at(call, 1)?,
        };
        Ok(cidr(call)?.contains(&address).into())
    }),
    method("containsCIDR", 1..=1, BOOL, |call| {
        let subnet = match call.value(1)? {
            Value::Cidr(subnet) => *subnet,
            _ => parse_cidr_at(call, 1)?,
        };
        Ok(cidr(call)?.contains(&subnet).into())
    }),
    method("ip", 0..=0, IP, |call| Ok(Value::Ip(cidr(call)?.addr()))),
    method("masked", 0..=0, CIDR, |call| Ok(Value::Cidr(cidr(call)?.trunc()))),
    method("prefixLength", 0..=0, INT, |call| Ok(Value::Int(cidr(call)?.prefix_len().into()))),
];

/// Kubernetes refuses an IPv4 address that is written as an IPv6 one.
fn parse_ip(text: &str) -> Option<IpAddr> {
    text.parse().ok().filter(|address: &IpAddr| address.to_canonical() == *address)
}

fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.split_once('/')?;
    // A sign or a leading zero is not allowed.
    let bits = length.parse().ok().filter(|bits: &u8| bits.to_string() == length)?;
    IpNet::new(parse_ip(address)?, bits).ok()
}

fn parse_ip_at(call: &mut Call<'_>, index: usize) -> Result<IpAddr> {
    parse_ip(call.string(index)?).ok_or_else(|| call.error("the string is not an IP address"))
}

fn parse_cidr_at(call: &mut Call<'_>, index: usize) -> Result<IpNet> {
    parse_cidr(call.string(index)?).ok_or_else(|| call.error("the string is not a CIDR such as 10.0.0.0/8"))
}

fn ip(call: &mut Call<'_>) -> Result<IpAddr> {
    match call.value(0)? {
        Value::Ip(address) => Ok(*address),
        _ => Err(call.mismatch()),
    }
}

fn cidr(call: &mut Call<'_>) -> Result<IpNet> {
    match call.value(0)? {
        Value::Cidr(network) => Ok(*network),
        _ => Err(call.mismatch()),
    }
}

fn is_link_local_multicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => matches!(address.octets(), [224, 0, 0, _]),
        IpAddr::V6(address) => address.segments()[0] & 0xff0f == 0xff02,
    }
}

fn is_link_local_unicast(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

/// As in Go, a private address counts as global.
fn is_global_unicast(address: IpAddr) -> bool {
    !(address.is_unspecified()
        || address.is_loopback()
        || address.is_multicast()
        || is_link_local_unicast(address)
        || matches!(address, IpAddr::V4(address) if address.is_broadcast()))
}
