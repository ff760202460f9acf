//! `windrose install --broker`.

use anyhow::Result;
use k8s_openapi::api::apps::v1::Deployment;
use serde_json::{Value, json};
use windrose_api::HubService;
use windrose_api::operator::{AuthType, ClusterManagerSpec, HubDriver};
use windrose_install::hub::NAMESPACE;

use super::target::{InstallTarget, args};

/// The merge patch that turns the broker on. Without a host it keeps the address that it has, or else gets a load
/// balancer. A host goes first, and so into new join tokens. The other addresses stay, as clusters may use them.
pub(super) fn patch(stored: &ClusterManagerSpec, host: Option<&str>) -> Value {
    let mut drivers = stored.registration_configuration.clone().unwrap_or_default().registration_drivers;
    if drivers.iter().all(|driver| driver.auth_type != AuthType::Grpc) {
        drivers.push(HubDriver { auth_type: AuthType::Grpc, csr: None, grpc: None, awsirsa: None });
    }
    let mut spec = json!({"registrationConfiguration": {"registrationDrivers": drivers}});
    let exposures = stored.server_configuration.iter().flat_map(|config| config.endpoints_exposure.iter());
    let mut exposures: Vec<_> = exposures.flatten().map(|exposure| json!(exposure)).collect();
    let endpoint = match host {
        Some(host) => json!({"type": "hostname", "hostname": {"host": host}}),
        None if exposures.iter().any(|exposure| exposure["grpc"].is_object()) => return json!({"spec": spec}),
        None => json!({"type": "loadBalancer"}),
    };
    exposures.retain(|exposure| exposure["grpc"] != endpoint);
    exposures.insert(0, json!({"protocol": "grpc", "grpc": endpoint}));
    spec["serverConfiguration"] = json!({"endpointsExposure": exposures});
    json!({"spec": spec})
}

/// The registration service's Deployment, or null.
pub(super) async fn registration(target: &InstallTarget) -> Result<Value> {
    Ok(json!(target.get::<Deployment>(NAMESPACE, &HubService::Registration.object_name()).await?))
}

/// The address that the registration service puts in join tokens, once it has one.
pub(super) fn address(registration: &Value) -> Option<&str> {
    args(registration).find_map(|arg| arg.strip_prefix("--broker-address="))
}

/// Why join tokens do not name the broker yet. The ClusterManager's conditions cannot tell: a load balancer's address
/// changes the Deployment, and not the generation that they are for.
pub(super) fn wait_reason(registration: &Value) -> Option<&'static str> {
    if address(registration).is_none() {
        return Some("Waiting for the broker's load balancer to get an address");
    }
    let status = &registration["status"];
    let desired = &registration["spec"]["replicas"];
    let is_rolled_out = status["observedGeneration"].as_i64()
        >= registration["metadata"]["generation"].as_i64()
        && ["replicas", "updatedReplicas", "availableReplicas"].iter().all(|count| status[count] == *desired);
    (!is_rolled_out).then_some("Waiting for the registration service to restart with the broker's address")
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

    #[test]
    fn a_host_goes_in_front_of_the_addresses_that_clusters_may_use() {
        let mut spec = ClusterManagerSpec::default();
        for host in [None, Some("a"), Some("b"), Some("a")] {
            spec = serde_json::from_value(patch(&spec, host)["spec"].take()).unwrap();
        }
        let exposures = spec.server_configuration.unwrap().endpoints_exposure.unwrap();
        let endpoints: Vec<_> = exposures.iter().map(|exposure| json!(exposure.grpc)).collect();
        let named = |host| json!({"type": "hostname", "hostname": {"host": host}});
        assert_eq!(endpoints, [named("a"), named("b"), json!({"type": "loadBalancer"})]);
    }

    #[test]
    fn the_broker_is_ready_once_every_registration_pod_has_its_address() {
        for (arg, observed, replicas, expected) in [
            ("--other", 2, 1, "load balancer"),
            ("--broker-address=a:443", 1, 1, "restart"),
            ("--broker-address=a:443", 2, 2, "restart"),
            ("--broker-address=a:443", 2, 1, "ready"),
        ] {
            let registration = json!({
                "metadata": {"generation": 2},
                "spec": {"replicas": 1, "template": {"spec": {"containers": [{"args": [arg]}]}}},
                "status": {"observedGeneration": observed, "replicas": replicas,
                           "updatedReplicas": 1, "availableReplicas": 1},
            });
            assert!(wait_reason(&registration).unwrap_or("ready").contains(expected), "{registration}");
        }
    }
}
