//! `windrose install --broker`.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_api::operator::{AuthType, ClusterManagerSpec, HubDriver};
use windrose_install::hub::NAMESPACE;

use super::target::{InstallTarget, args};

/// The merge patch that turns the broker on. Without a host it keeps the address that it has, or else gets a load
/// balancer.
pub(super) fn patch(stored: &ClusterManagerSpec, host: Option<&str>) -> Value {
    let mut drivers = stored.registration_configuration.clone().unwrap_or_default().registration_drivers;
    if drivers.iter().all(|driver| driver.auth_type != AuthType::Grpc) {
        drivers.push(HubDriver { auth_type: AuthType::Grpc, csr: None, grpc: None, awsirsa: None });
    }
    let mut spec = json!({"registrationConfiguration": {"registrationDrivers": drivers}});
    let exposures = stored.server_configuration.iter().flat_map(|config| config.endpoints_exposure.iter());
    let is_exposed = exposures.flatten().any(|exposure| exposure.grpc.is_some());
    let endpoint = match host {
        Some(host) => json!({"type": "hostname", "hostname": {"host": host}}),
        None if is_exposed => return json!({"spec": spec}),
        None => json!({"type": "loadBalancer"}),
    };
    spec["serverConfiguration"] = json!({"endpointsExposure": [{"protocol": "grpc", "grpc": endpoint}]});
    json!({"spec": spec})
}

/// The address that the registration service puts in join tokens, once it has one.
pub(super) async fn address(target: &InstallTarget) -> Result<Option<String>> {
    let live = json!(target.get::<Deployment>(NAMESPACE, &HubService::Registration.object_name()).await?);
    Ok(args(&live).find_map(|arg| arg.strip_prefix("--broker-address=")).map(String::from))
}

pub(super) fn parse_host(text: &str) -> Result<String, &'static str> {
    let is_name = !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c));
    match is_name || text.parse::<std::net::IpAddr>().is_ok() {
        true => Ok(text.to_owned()),
        false => Err("expected a name or an IP address, with no port"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_broker_keeps_its_address_and_the_other_drivers() {
        let first = patch(&ClusterManagerSpec::default(), None)["spec"].take();
        assert_eq!(first["serverConfiguration"]["endpointsExposure"][0]["grpc"]["type"], "loadBalancer");

        let mut named = patch(&ClusterManagerSpec::default(), Some("broker.example"))["spec"].take();
        let drivers = json!({"registrationDrivers": [{"authType": "csr"}, {"authType": "grpc"}]});
        named["registrationConfiguration"] = drivers.clone();
        let again = patch(&serde_json::from_value(named).unwrap(), None);
        assert_eq!(again, json!({"spec": {"registrationConfiguration": drivers}}));
    }
}
