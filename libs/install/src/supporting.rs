//! The objects that support a Deployment, such as its Service. Each has the Deployment's name.

use k8s_openapi::api::autoscaling::v2::{
    CrossVersionObjectReference, HorizontalPodAutoscaler, HorizontalPodAutoscalerSpec, MetricSpec,
    MetricTarget, ResourceMetricSource,
};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use windrose_api::object::{Object, meta};
use windrose_api::operator::{Autoscaling, ServiceType};

use crate::workload::selector;

/// Each port targets the container port of the same name.
pub(crate) fn service(namespace: &str, name: &str, r#type: ServiceType, ports: &[(&str, i32)]) -> Object {
    let ports = ports.iter().map(|&(name, port)| ServicePort {
        name: Some(name.to_owned()),
        protocol: Some("TCP".to_owned()),
        port,
        target_port: Some(IntOrString::String(name.to_owned())),
        ..ServicePort::default()
    });
    let spec = ServiceSpec {
        type_: Some(format!("{type:?}")),
        selector: selector(name).match_labels,
        ports: Some(ports.collect()),
        ..ServiceSpec::default()
    };
    Object::of(&Service { metadata: meta(namespace, name), spec: Some(spec), status: None })
}

/// Allows one eviction at a time, so that a single replica does not block a node's drain.
pub(crate) fn disruption_budget(namespace: &str, name: &str) -> Object {
    let spec = PodDisruptionBudgetSpec {
        selector: Some(selector(name)),
        max_unavailable: Some(IntOrString::Int(1)),
        ..PodDisruptionBudgetSpec::default()
    };
    Object::of(&PodDisruptionBudget { metadata: meta(namespace, name), spec: Some(spec), status: None })
}

/// Who may reach a pod's main port.
#[derive(Clone, Copy)]
pub(crate) enum AllowedIngress<'a> {
    Nobody,
    PodsOf(&'a str),
    Anyone,
}

/// The admin port stays open, for probes and metrics. Egress is not limited: no selector can match an API server.
pub(crate) fn network_policy(namespace: &str, name: &str, allowed: AllowedIngress<'_>) -> Object {
    let allow = |port: &str, from| {
        let port = Some(IntOrString::String(port.to_owned()));
        let protocol = Some("TCP".to_owned());
        NetworkPolicyIngressRule {
            ports: Some(vec![NetworkPolicyPort { port, protocol, end_port: None }]),
            from,
        }
    };
    let main = match allowed {
        AllowedIngress::Nobody => None,
        AllowedIngress::Anyone => Some(allow("https", None)),
        AllowedIngress::PodsOf(name) => {
            let peer = NetworkPolicyPeer { pod_selector: Some(selector(name)), ..Default::default() };
            Some(allow("https", Some(vec![peer])))
        }
    };
    let spec = NetworkPolicySpec {
        pod_selector: selector(name).into(),
        policy_types: Some(vec!["Ingress".to_owned()]),
        ingress: Some(main.into_iter().chain([allow("admin", None)]).collect()),
        egress: None,
    };
    Object::of(&NetworkPolicy { metadata: meta(namespace, name), spec: Some(spec) })
}

/// The target is an absolute amount of CPU rather than a percentage of the request, which is tiny by default.
pub(crate) fn autoscaler(namespace: &str, name: &str, settings: &Autoscaling) -> Object {
    let target = MetricTarget {
        type_: "AverageValue".to_owned(),
        average_value: Some(Quantity(format!("{}m", settings.target_millicores))),
        ..MetricTarget::default()
    };
    let spec = HorizontalPodAutoscalerSpec {
        scale_target_ref: CrossVersionObjectReference {
            api_version: Some("apps/v1".to_owned()),
            kind: "Deployment".to_owned(),
            name: name.to_owned(),
        },
        min_replicas: Some(settings.min_replicas),
        max_replicas: settings.max_replicas,
        metrics: Some(vec![MetricSpec {
            type_: "Resource".to_owned(),
            resource: Some(ResourceMetricSource { name: "cpu".to_owned(), target }),
            ..MetricSpec::default()
        }]),
        behavior: None,
    };
    Object::of(&HorizontalPodAutoscaler { metadata: meta(namespace, name), spec: spec.into(), status: None })
}
