use serde_json::{Value, json};

use super::*;

/// Every object but the CRDs, as one text.
fn rendered(spec: &Value) -> String {
    let spec = serde_json::from_value(spec.clone()).unwrap();
    let hub = HubInstallation::new("n", &spec);
    let facts = HubFacts {
        hub_url: Some("https://published".into()),
        cluster_ips: [("windrose-fanout".into(), "2001:db8::2".into())].into(),
        load_balancers: [("windrose-broker".into(), vec!["2001:db8::3".into()])].into(),
        ..HubFacts::default()
    };
    let objects = [hub.rbac(), hub.services(), hub.runtime(&facts), hub.webhooks("")].concat();
    objects.iter().map(|object| object.body.to_string()).collect()
}

#[test]
fn the_spec_decides_the_objects() {
    let on = |feature| json!({"featureGates": [{"feature": feature, "mode": "Enable"}]});
    let off = |feature| json!({"featureGates": [{"feature": feature}]});
    let hosted =
        json!({"mode": "Hosted", "hosted": {"workWebhookConfiguration": {"address": "2001:db8::1"}}});
    let named = json!({"registrationWebhookConfiguration": {"address": "a.example", "port": 7}});
    let bind = json!({"port": 1, "healthProbePort": 2, "hostNetwork": true});
    let bound = json!({"default": {"addonWebhookConfiguration": {"bindConfiguration": bind}}});
    let csr = json!({"registrationDrivers": [{"authType": "csr", "csr": {"autoApprovedIdentities": ["a"]}}]});
    let cleans = json!({"featureGates": [
        {"feature": "ManifestWorkReplicaSet"}, {"feature": "CleanUpCompletedManifestWork", "mode": "Enable"},
    ]});
    let tolerant = json!({"tolerations": [{"key": "a"}]});
    let given = json!({"type": "ResourceRequirement", "resourceRequirements": {"limits": {"cpu": 2}}});
    let grpc =
        json!({"registrationDrivers": [{"authType": "grpc", "grpc": {"autoApprovedIdentities": ["a"]}}]});
    let balanced = json!({"endpointsExposure": [{"grpc": {"type": "loadBalancer"}}]});
    for (spec, has, lacks) in [
        (json!({"serverConfiguration": balanced}), "endpointslices", "broker"),
        (json!({}), "--backend=fanout", "--backend=source"),
        (json!({"source": {"image": "with-git"}}), r#""image":"with-git""#, "--allowed-networks"),
        (
            json!({"source": {"image": "a", "allowedNetworks": ["10.0.0.0/8"]}}),
            "--allowed-networks=10.0.0.0/8",
            "--backend=broker",
        ),
        (json!({"registrationConfiguration": grpc}), "--auto-approved-grpc-users=a", "LoadBalancer"),
        (
            json!({"registrationConfiguration": grpc, "serverConfiguration": balanced}),
            "LoadBalancer",
            "--backend=broker",
        ),
        (json!({}), "--hub-url=https://published", "--feature-gates"),
        (json!({"hubCA": "given"}), r#"{"ca-bundle.crt":"given"}"#, "serviceaccount/ca.crt"),
        (json!({"registrationConfiguration": grpc}), "--broker-address=[2001:db8::3]:443", "hub-ca/"),
        (json!({}), "2001:db8::2", "NetworkPolicy"),
        (json!({}), "16Mi", "\"replicas\""),
        (json!({"hubURL": "https://given"}), "--hub-url=https://given", "published"),
        (
            json!({"registrationConfiguration": on("DefaultClusterSet")}),
            "windrose-registration",
            "--feature-gates",
        ),
        (
            json!({"registrationConfiguration": off("DefaultClusterSet")}),
            "--feature-gates=DefaultClusterSet=false",
            "=true",
        ),
        (json!({"registrationConfiguration": on("NetworkPolicies")}), "NetworkPolicy", "--feature-gates"),
        (
            json!({"registrationConfiguration": {"autoApproveUsers": ["a", "b"]}}),
            "approval-users=a,b",
            "csr-users",
        ),
        (json!({"workConfiguration": off("ManifestWorkReplicaSet")}), "--backend=status", "--backend=fanout"),
        (json!({"deployOption": hosted}), "https://[2001:db8::1]:443/", "--backend=operator"),
        (json!({"deployOption": bound}), "--listen=[::]:1\"", "9443"),
        (json!({"resourceRequirement": {"type": "BestEffort"}}), "\"resources\":{}", "16Mi"),
        (json!({"resourceRequirement": given}), r#""limits":{"cpu":"2"}"#, "16Mi"),
        (json!({}), r#""failurePolicy":"Fail""#, "Ignore"),
        (json!({}), r#""timeoutSeconds":10"#, "nodeSelector"),
        (
            json!({"nodePlacement": {"nodeSelector": {"a": "b"}}}),
            r#""nodeSelector":{"a":"b"}"#,
            "tolerations",
        ),
        (
            json!({"deployOption": {"mode": "Hosted", "hosted": named}}),
            "https://a.example:7/",
            "open-cluster-management-hub",
        ),
        (json!({}), r#""cpu":"2m""#, "limits"),
        (json!({}), r#""--listen=[::]:9443","--admin-listen=[::]:8000""#, "hostNetwork"),
        (json!({"deployOption": bound}), r#""--admin-listen=[::]:2""#, "9443"),
        (json!({"deployOption": bound}), r#""hostNetwork":true"#, "9443"),
        (json!({"deployOption": hosted}), "--kubeconfig=/var/run/secrets/hub/kubeconfig", "ExternalName"),
        (json!({"deployOption": hosted}), r#""secretName":"windrose-placement-kubeconfig""#, "--hub-ca-file"),
        (json!({"registrationConfiguration": csr}), "--auto-approved-csr-users=a", "grpc-users"),
        (json!({"workConfiguration": cleans}), "CleanUpCompletedManifestWork=true", "--work-driver"),
        (json!({"nodePlacement": tolerant}), r#""tolerations":[{"key":"a"}]"#, "nodeSelector"),
        (json!({"gateway": {"serviceType": "LoadBalancer"}}), "LoadBalancer", "NodePort"),
    ] {
        let text = rendered(&spec);
        assert_eq!((text.contains(has), text.contains(lacks)), (true, false), "{spec}");
    }
}

#[test]
fn the_work_driver_decides_the_flags_of_fanout_the_broker_and_registration() {
    let flags = |driver: &str, gate: &str, component: &str| {
        let gates = json!([{"feature": "CloudEventsDrivers", "mode": gate}]);
        let spec = json!({"workConfiguration": {"workDriver": driver, "featureGates": gates}});
        let spec = serde_json::from_value(spec).unwrap();
        let objects = HubInstallation::new("n", &spec).runtime(&HubFacts::default());
        let found = objects
            .iter()
            .find(|object| object.resource.kind == "Deployment" && object.name().ends_with(component))?;
        let pod = &found.body["spec"]["template"]["spec"];
        let args = pod["containers"][0]["args"].as_array()?.iter().filter_map(Value::as_str);
        let args: Vec<_> = args.filter(|arg| arg.contains("driver") || arg.contains("cloudevents")).collect();
        assert_eq!(pod["volumes"].to_string().contains(WORK_DRIVER_SECRET), args.len() > 1, "{component}");
        Some(args.join(" "))
    };
    let dials = |driver| {
        format!(
            "--work-driver={driver} --work-driver-config=/var/run/secrets/work/config.yaml \
             --cloudevents-client-id=work-controller-$(POD_NAME)"
        )
    };
    for (driver, gate, fanout, broker, registration) in [
        ("kube", "Enable", "", None, ""),
        ("mqtt", "Disable", "", None, ""),
        ("mqtt", "Enable", "--work-driver=mqtt", Some(dials("mqtt")), ""),
        ("grpc", "Enable", "--work-driver=grpc", Some(dials("grpc")), ""),
        (
            "broker",
            "Disable",
            "--work-driver=broker",
            Some(String::new()),
            "--enabled-registration-drivers=csr,grpc",
        ),
    ] {
        assert_eq!(
            ["fanout", "broker", "registration"].map(|component| flags(driver, gate, component)),
            [Some(fanout.to_owned()), broker, Some(registration.to_owned())],
            "{driver}"
        );
    }
}

#[test]
fn what_has_no_effect_is_named() {
    let spec = json!({
        "services": {"fanuot": {}},
        "workConfiguration": {"workDriver": "grpc", "featureGates": [{"feature": "AddonManagement"}]},
        "placementConfiguration": {"featureGates": [{"feature": "SIGPlacementDecision", "mode": "Enable"}]},
    });
    let spec = serde_json::from_value(spec).unwrap();
    let hub = HubInstallation::new("n", &spec);
    assert_eq!(
        hub.ignored_settings(),
        [
            "workDriver without the feature gate CloudEventsDrivers",
            "the feature gate SIGPlacementDecision",
            "services.fanuot"
        ]
    );
    assert_eq!(hub.feature_gates.unknown, ["AddonManagement"]);
    assert_eq!((hub.components().len(), hub.crds(None).len()), (8, 12));
}

#[test]
fn the_crd_of_cluster_profiles_comes_with_its_gate() {
    let gates = json!([{"feature": "ClusterProfile", "mode": "Enable"}]);
    let spec = json!({"registrationConfiguration": {"featureGates": gates}});
    let spec = serde_json::from_value(spec).unwrap();
    assert!(
        HubInstallation::new("n", &spec).crds(None).iter().any(|crd| crd.spec.names.kind == "ClusterProfile")
    );
}

#[test]
fn each_gate_is_known_in_its_own_section_and_has_its_default() {
    for (section, on, off) in [
        (
            "registrationConfiguration",
            "DefaultClusterSet ResourceCleanup",
            "ManagedClusterAutoApproval ClusterProfile ClusterImporter \
             V1beta1CSRAPICompatibility NetworkPolicies",
        ),
        (
            "workConfiguration",
            "ManifestWorkReplicaSet NilExecutorValidating",
            "CleanUpCompletedManifestWork CloudEventsDrivers",
        ),
        ("addOnManagerConfiguration", "AddonManagement", ""),
        ("placementConfiguration", "", "SIGPlacementDecision PlacementDebugServer"),
    ] {
        for gate in on.split_whitespace().chain(off.split_whitespace()) {
            let specs =
                [json!({}), json!({section: {"featureGates": [{"feature": gate, "mode": "Enable"}]}})];
            let [plain, set] = specs
                .map(|spec| HubInstallation::new("n", &serde_json::from_value(spec).unwrap()).feature_gates);
            assert_eq!((plain.is_enabled(gate), set.is_enabled(gate)), (on.contains(gate), true), "{gate}");
        }
    }
}

#[test]
fn conversion_goes_through_the_service_wherever_the_webhook_listens() {
    let bound = json!({"addonWebhookConfiguration": {"bindConfiguration": {"port": 1}}});
    let spec = serde_json::from_value(json!({"deployOption": {"default": bound}})).unwrap();
    let hub = HubInstallation::new("n", &spec);
    let crds = hub.crds(Some("ca")).into_iter();
    let reached: Vec<_> =
        crds.filter_map(|crd| Some(json!(crd.spec.conversion?.webhook?.client_config))).collect();
    let service =
        json!({"namespace": NAMESPACE, "name": "windrose-webhook", "path": "/convert", "port": 443});
    assert_eq!(reached, vec![json!({"caBundle": "Y2E=", "service": service}); 2]);
    assert_eq!(
        hub.certificate_hosts(HubService::Webhook, &HubFacts::default()),
        ["windrose-webhook.open-cluster-management-hub.svc"]
    );
}
