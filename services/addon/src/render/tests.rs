use windrose_api::work::FeedbackType;
use windrose_controller::Key;

use super::rules::ORPHAN_ANNOTATION;
use super::*;

fn deployment() -> Value {
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web", "namespace": "own"}, 
        "spec": {"template": {"spec": {
        "tolerations": [{"key": "template"}],
        "initContainers": [{"name": "init", "image": "quay.io/a/init"}],
        "containers": [{"name": "main", "image": "quay.io/a/main:1", "resources": {"requests": {"cpu": "9"}}},
            {"name": "side", "image": "docker.io/b/side"}]}}}})
}

fn object(kind: &str, metadata: Value) -> Value {
    let mut object = json!({"apiVersion": if kind == "Job" { "batch/v1" } else { "v1" }, "kind": kind});
    object["metadata"] = metadata;
    object
}

fn rendered(
    manifests: &[Value],
    registration: &Value,
    settings: &Value,
    registries: Option<&str>,
) -> Result<RenderedAddon, String> {
    let template = json!({"addonName": "a", "agentSpec": {"workload": {"manifests": manifests}},
        "registration": registration});
    let template = Deserialize::deserialize(template).unwrap();
    let settings = Option::deserialize(settings).unwrap();
    from_parts(
        &template,
        &settings.unwrap_or_default(),
        StringMap::new(),
        &RenderTarget { addon: "a", cluster: "c", registries, was_moved_by_default: false },
    )
}

fn pod(settings: &Value, registries: Option<&str>) -> Value {
    let rendering = rendered(&[deployment()], &json!([]), settings, registries).unwrap();
    rendering.deploy.workload.manifests[0]["spec"]["template"]["spec"].clone()
}

fn names(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item["name"].as_str().unwrap()).collect()
}

#[test]
fn pods_get_their_names_credentials_and_proxy() {
    let signer = json!({"signerName": "a.io/b.c", "signingCA": {"name": "ca"}});
    let registration = json!([{"type": "KubeClient"}, {"type": "CustomSigner", "customSigner": signer}]);
    let settings = json!({"customizedVariables": [{"name": "CLUSTER_NAME", "value": "forged"},
        {"name": "OTHER"}],
        "proxyConfig": {"httpsProxy": "https://proxy", "caBundle": "Y2E="}});
    let manifests =
        rendered(&[deployment()], &registration, &settings, None).unwrap().deploy.workload.manifests;
    let pod = &manifests[0]["spec"]["template"]["spec"];
    let env = &pod["containers"][1]["env"];
    assert_eq!(
        names(env),
        [
            "HUB_KUBECONFIG",
            "CLUSTER_NAME",
            "INSTALL_NAMESPACE",
            "HTTPS_PROXY",
            "https_proxy",
            "CA_BUNDLE_FILE_PATH"
        ]
    );
    assert_eq!(env[1]["value"], "c");
    assert_eq!(names(&pod["volumes"]), ["hub-kubeconfig", "cert-a-io-b-c", "proxy-ca-bundle"]);
    assert_eq!(pod["volumes"][1]["secret"]["secretName"], "a-a.io-b.c-client-cert");
    assert_eq!(pod["containers"][0]["volumeMounts"][1]["mountPath"], "/managed/a.io-b.c");
    assert_eq!(pod["initContainers"], deployment()["spec"]["template"]["spec"]["initContainers"]);
    assert_eq!(manifests[1]["metadata"], json!({"name": "a-proxy-ca", "namespace": "own"}));
    assert_eq!(manifests[1]["data"], json!({"ca-bundle.crt": "ca"}));
}

#[test]
fn a_pod_keeps_its_own_variables_and_gets_no_ca_without_a_proxy() {
    let mut workload = deployment();
    workload["spec"]["template"]["spec"]["containers"][0]["env"] = json!([{"name": "CLUSTER_NAME",
        "value": "{{CLUSTER_NAME}}"}, {"name": "URL", "value": "$(CLUSTER_NAME).x"}]);
    let settings = json!({"proxyConfig": {"caBundle": "Y2E="}});
    let manifests = rendered(&[workload], &json!([]), &settings, None).unwrap().deploy.workload.manifests;
    let pod = &manifests[0]["spec"]["template"]["spec"];
    let expected = ["CLUSTER_NAME", "URL", "CLUSTER_NAME", "INSTALL_NAMESPACE"];
    assert_eq!(names(&pod["containers"][0]["env"]), expected);
    assert!(pod["volumes"].is_null() && manifests[1]["kind"] == "ConfigMap");
}

#[test]
fn the_last_mirror_and_the_last_resources_that_match_win() {
    let images =
        |pod: Value| [0, 1].map(|index| pod["containers"][index]["image"].as_str().unwrap().to_owned());
    let annotation =
        Some(r#"{"registries": [{"source": "", "mirror": "all"}, {"source": "quay.io/", "mirror": "m/"}]}"#);
    assert_eq!(images(pod(&json!({}), annotation)), ["m/a/main:1", "all/side"]);
    let own = json!({"registries": [{"source": "docker.io", "mirror": "own"}]});
    assert_eq!(images(pod(&own, annotation)), ["quay.io/a/main:1", "own/b/side"]);

    let limit = |id, cpu| json!({"containerID": id, "resources": {"limits": {"cpu": cpu}}});
    let requirements = [
        limit("*:*:*", "1"),
        limit("deployments:web:side", "2"),
        limit("daemonsets:*:*", "3"),
        limit("*:we:*", "4"),
    ];
    let pod = pod(&json!({"resourceRequirements": requirements}), None);
    assert_eq!([0, 1].map(|index| &pod["containers"][index]["resources"]["limits"]["cpu"]), ["1", "2"]);
    assert_eq!(pod["containers"][0]["resources"], json!({"limits": {"cpu": "1"}}));
}

#[test]
fn tolerations_need_no_node_selector() {
    let tolerant = pod(&json!({"nodePlacement": {"tolerations": [{"key": "config"}]}}), None);
    assert_eq!(tolerant["tolerations"], json!([{"key": "config"}]));
    let selective = pod(&json!({"nodePlacement": {"nodeSelector": {"a": "b"}}}), None);
    assert_eq!((&selective["nodeSelector"], &selective["tolerations"]), (&json!({"a": "b"}), &Value::Null));
}

#[test]
fn the_install_namespace_moves_everything_only_if_it_is_set() {
    let mut binding = object("ClusterRoleBinding", json!({"name": "b"}));
    binding["subjects"] = json!([{"name": "s", "namespace": "own"}]);
    let manifests = [deployment(), object("Namespace", json!({"name": "own"})), binding];
    for (settings, expected) in [
        (json!(null), "own"),
        (json!({"agentInstallNamespace": ""}), "own"),
        (json!({"agentInstallNamespace": "n"}), "n"),
        (json!({"customizedVariables": [{"name": "A"}]}), "own"),
    ] {
        let RenderedAddon { namespace, deploy, .. } =
            rendered(&manifests, &json!([]), &settings, None).unwrap();
        let all = &deploy.workload.manifests;
        assert_eq!(
            [
                &all[0]["metadata"]["namespace"],
                &all[1]["metadata"]["name"],
                &all[2]["subjects"][0]["namespace"]
            ],
            [expected; 3]
        );
        assert_eq!([&namespace, &deploy.manifest_configs[0].resource_identifier.namespace], [expected; 2]);
        assert_eq!(all[2]["metadata"], json!({"name": "b"}));
    }
}

#[test]
fn hooks_get_their_own_work_and_orphans_get_a_rule() {
    let hook = object("Job", json!({"name": "h", "labels": {PRE_DELETE: ""}}));
    let kept = object("NetworkPolicy", json!({"name": "k", "annotations": {ORPHAN_ANNOTATION: ""}}));
    let RenderedAddon { deploy, hook: hook_spec, .. } =
        rendered(&[hook.clone(), kept.clone()], &json!([]), &json!(null), None).unwrap();
    assert_eq!(
        (&deploy.workload.manifests, &hook_spec.as_ref().unwrap().workload.manifests),
        (&vec![kept], &vec![hook])
    );
    assert_eq!(
        hook_spec.unwrap().manifest_configs[0].feedback_rules[0].r#type,
        FeedbackType::WellKnownStatus
    );
    let rules = json!({"orphaningRules": [{"resource": "networkpolicies", "name": "k"}]});
    assert_eq!(
        json!(deploy.delete_option),
        json!({"propagationPolicy": "SelectivelyOrphan", "selectivelyOrphans": rules})
    );
}

#[test]
fn what_cannot_be_rendered_says_why() {
    let undefined = object("ConfigMap", json!({"name": "m", "labels": {"a": "{{A:integer}}"}}));
    for (manifests, registries, expected) in [
        (vec![undefined], None, "ConfigMap m: the variable A is not defined"),
        (vec![deployment(), deployment()], None, "Deployment web is in the template twice"),
        (vec![], None, "the template has no manifest to deploy"),
        (vec![deployment()], Some("{"), "image-registries cannot be read"),
    ] {
        let why = rendered(&manifests, &json!([]), &json!(null), registries).unwrap_err();
        assert!(why.contains(expected), "{why}");
    }
}

#[test]
fn a_manifest_stays_in_its_work_until_that_overflows() {
    let pack = |sizes: &[(&str, usize)], existing: &[_]| {
        let large = |(name, kib): &(&str, usize)| {
            object("ConfigMap", json!({"name": name, "labels": {"a": "x".repeat(kib << 10)}}))
        };
        let manifests: Vec<_> = sizes.iter().map(large).collect();
        let works = rendered(&manifests, &json!([]), &json!(null), None)
            .unwrap()
            .works(&Key::new("c", "a"), existing);
        let content = works.iter().map(|work| {
            let names: String = work
                .spec
                .workload
                .manifests
                .iter()
                .map(|manifest| text(manifest, "/metadata/name"))
                .collect();
            format!(
                "{}={names}",
                work.metadata.name.as_ref().unwrap().strip_prefix("addon-a-deploy-").unwrap()
            )
        });
        (content.collect::<Vec<_>>().join(" "), works)
    };
    let (first, works) = pack(&[("a", 190), ("b", 190), ("c", 190)], &[]);
    assert_eq!(first, "0=ab 1=c");
    assert_eq!(pack(&[("c", 190)], &works).0, "1=c");
    assert_eq!(pack(&[("d", 190), ("a", 240), ("b", 240), ("c", 190)], &works).0, "0=ab 1=dc");
    assert_eq!(pack(&[("a", 300), ("b", 300), ("c", 190)], &works).0, "0=a 1=c 2=b");
}

#[test]
fn an_inheriting_config_keeps_what_it_does_not_set() {
    let read = |spec: Value| AddOnDeploymentConfigSpec::deserialize(spec).unwrap();
    let variable = |name, value| json!({"name": name, "value": value});
    let lower = json!({"agentInstallNamespace": "n", "proxyConfig": {"noProxy": "x"},
        "customizedVariables": [variable("A", "1"), variable("B", "1")]});
    let merged =
        inherit(read(json!({"inherit": true, "customizedVariables": [variable("B", "2")]})), read(lower));
    let variables = variables_of(&AddOnTemplateSpec::default(), &merged, "c");
    assert_eq!(json!(variables), json!({"A": "1", "B": "2", "CLUSTER_NAME": "c", "INSTALL_NAMESPACE": "n"}));
    assert!(merged.proxy_config.is_some());
}

#[test]
fn only_deployments_and_daemon_sets_are_changed_and_the_first_names_the_namespace() {
    let workload = |kind: &str| {
        let mut workload = deployment();
        (workload["kind"], workload["metadata"]["namespace"]) = (kind.into(), kind.to_lowercase().into());
        workload
    };
    let all = ["StatefulSet", "DaemonSet", "Deployment"].map(workload);
    for (count, expected) in [(1, DEFAULT_INSTALL_NAMESPACE), (2, "daemonset"), (3, "deployment")] {
        let rendering = rendered(&all[..count], &json!([]), &json!(null), None).unwrap();
        assert_eq!(rendering.namespace, expected);
        let manifests = rendering.deploy.workload.manifests;
        assert_eq!(manifests[0], all[0]);
        for manifest in &manifests[1..] {
            assert_eq!(
                names(&manifest["spec"]["template"]["spec"]["containers"][0]["env"]),
                ["CLUSTER_NAME"]
            );
        }
    }
}

#[test]
fn a_config_may_override_the_kubeconfig_and_not_the_namespace() {
    let container = |settings: Value| {
        let rendering = rendered(&[deployment()], &json!([{"type": "KubeClient"}]), &settings, None).unwrap();
        rendering.deploy.workload.manifests[0]["spec"]["template"]["spec"]["containers"][0].clone()
    };
    let plain = container(json!(null));
    assert_eq!(plain["env"][0]["value"], "/managed/hub-kubeconfig/kubeconfig");
    assert_eq!(
        plain["volumeMounts"],
        json!([{"name": "hub-kubeconfig",
        "mountPath": "/managed/hub-kubeconfig"}])
    );
    let own = ["HUB_KUBECONFIG", "INSTALL_NAMESPACE"].map(|name| json!({"name": name, "value": "own"}));
    let overridden = container(json!({"agentInstallNamespace": "n", "customizedVariables": own}));
    assert_eq!([0, 1, 2].map(|index| &overridden["env"][index]["value"]), ["own", "c", "n"]);
}

#[test]
fn each_proxy_setting_is_also_set_in_lower_case() {
    let proxy = json!({"httpProxy": "1", "httpsProxy": "2", "noProxy": "3", "caBundle": "Y2E="});
    let container = pod(
        &json!({"agentInstallNamespace": "",
        "proxyConfig": proxy}),
        None,
    )["containers"][0]
        .take();
    let env = container["env"].as_array().unwrap().iter();
    let env: Vec<_> =
        env.map(|variable| format!("{}={}", text(variable, "/name"), text(variable, "/value"))).collect();
    let expected = "CLUSTER_NAME=c HTTP_PROXY=1 http_proxy=1 HTTPS_PROXY=2 https_proxy=2 NO_PROXY=3 no_proxy=3 \
        CA_BUNDLE_FILE_PATH=/managed/proxy-ca/ca-bundle.crt";
    assert_eq!(env.join(" "), expected);
    assert_eq!(
        container["volumeMounts"],
        json!([{"name": "proxy-ca-bundle",
        "mountPath": "/managed/proxy-ca"}])
    );
}

#[test]
fn the_templates_own_rules_stay_beside_the_well_known_ones() {
    let own = json!({"type": "JSONPaths", "jsonPaths": [{"name": "n", "path": ".status.n"}]});
    let config = json!({"resourceIdentifier": resource_identifier(&deployment()), "feedbackRules": [own]});
    let base = ManifestWorkSpec::deserialize(json!({"manifestConfigs": [config]})).unwrap();
    let spec = with_rules(&base, vec![deployment()], [WorkloadKind::Deployment, WorkloadKind::DaemonSet]);
    assert_eq!(spec.manifest_configs.len(), 1);
    assert_eq!(json!(spec.manifest_configs[0].feedback_rules), json!([own, {"type": "WellKnownStatus"}]));
}

#[test]
fn an_undefined_variable_is_empty_and_named_unless_the_template_is_strict() {
    let role =
        object("ClusterRole", json!({"name": "agent{{INSTALL_NAMESPACE}}", "labels": {"a": "{{ A }}"}}));
    let rendering = rendered(std::slice::from_ref(&role), &json!([]), &json!(null), None).unwrap();
    assert_eq!(
        rendering.deploy.workload.manifests[0]["metadata"],
        json!({"name": "agent", "labels": {"a": ""}})
    );
    assert!(
        rendering
            .undefined_variables()
            .unwrap()
            .starts_with("no config defines {{ A }}, {{INSTALL_NAMESPACE}},")
    );

    let template =
        json!({"addonName": "a", "strictVariables": true, "agentSpec": {"workload": {"manifests": [role]}}});
    let target = RenderTarget { addon: "a", cluster: "c", registries: None, was_moved_by_default: false };
    let strict = from_parts(
        &Deserialize::deserialize(template).unwrap(),
        &AddOnDeploymentConfigSpec::default(),
        StringMap::new(),
        &target,
    );
    assert!(strict.unwrap_err().starts_with("ClusterRole agent{{INSTALL_NAMESPACE}}: "));
}

#[test]
fn where_a_config_names_no_namespace_the_variable_says_where_the_add_on_runs() {
    let settings = json!({"customizedVariables": [{"name": "N", "value": "n"}]});
    for (declared, expected) in
        [("own", "own"), ("{{N}}", "n"), ("{{INSTALL_NAMESPACE}}", DEFAULT_INSTALL_NAMESPACE)]
    {
        let mut workload = deployment();
        workload["metadata"] = json!({"name": "{{INSTALL_NAMESPACE}}", "namespace": declared});
        let rendering = rendered(&[workload], &json!([]), &settings, None).unwrap();
        assert_eq!(
            rendering.deploy.workload.manifests[0]["metadata"],
            json!({"name": expected, "namespace": expected})
        );
    }
}
