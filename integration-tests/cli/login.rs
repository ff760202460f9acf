use std::os::unix::fs::PermissionsExt;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, SYSTEM_NAMESPACE};

use super::{ROOT, assert_has, grant, isolated, outcome};
use crate::support::{BINARY, Rest, eventually, sandbox};

/// A kubeconfig's user who has a certificate, and may do nothing but ask for tokens.
async fn certified_user(hub: &ControlPlane) -> Value {
    let name = "cli-user";
    let rest = Rest::of(hub);
    let rule = json!({"apiGroups": [""], "resources": ["serviceaccounts/token"], "verbs": ["create"]});
    grant(hub, name, &json!({"kind": "User", "name": name}), &rule).await;
    let key = rcgen::KeyPair::generate().unwrap();
    let mut subject = rcgen::CertificateParams::default();
    subject.distinguished_name.push(rcgen::DnType::CommonName, name);
    let request = BASE64_STANDARD.encode(subject.serialize_request(&key).unwrap().pem().unwrap());
    let spec = json!({"request": request, "signerName": "kubernetes.io/kube-apiserver-client", "usages": ["client auth"]});
    let requests = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
    rest.create(requests, json!({"metadata": {"name": name}, "spec": spec})).await;
    hub.kubectl(["certificate", "approve", name]).await.unwrap();
    let certificate = eventually(async || {
        let request = rest.get(&format!("{requests}/{name}")).await?;
        request["status"].get("certificate").cloned().context("it is not signed")
    })
    .await;
    json!({"client-certificate-data": certificate, "client-key-data": BASE64_STANDARD.encode(key.serialize_pem())})
}

#[tokio::test]
async fn a_kubeconfig_with_only_a_certificate_logs_in_as_a_service_account() {
    let sandbox = sandbox().await;
    let home = tempfile::tempdir().unwrap();
    let run = async |args: &str| outcome(isolated(BINARY, home.path()).args(args.split(' '))).await;
    let view = sandbox.hub().kubectl(["config", "view", "--flatten", "-o", "json"]).await.unwrap();
    let mut kubeconfig: Value = serde_json::from_str(&view).unwrap();
    kubeconfig["users"][0]["user"] = certified_user(sandbox.hub()).await;
    let save = |kubeconfig: &Value| std::fs::write(home.path().join("kube"), kubeconfig.to_string()).unwrap();
    save(&kubeconfig);
    std::fs::copy(sandbox.ca_file(), home.path().join("ca")).unwrap();
    let hub = format!("--server {} --ca ca", sandbox.gateway_address());
    let file = home.path().join("config/contexts.json");

    assert_has(&run("get clusters").await.unwrap_err(), &["run `windrose login`"]);
    for (args, expected) in [
        ("--kubeconfig kube", "run `windrose login --service-account"),
        ("--kubeconfig kube --service-account nobody", "kubectl create serviceaccount nobody -n default"),
        ("--token wrong", "Unauthenticated"),
    ] {
        assert_has(&run(&format!("login {hub} {args}")).await.unwrap_err(), &[expected]);
        assert!(!file.exists());
    }

    let account = format!("{SYSTEM_NAMESPACE}/sandbox-user");
    run(&format!("login {hub} --kubeconfig kube --service-account {account} --context cert")).await.unwrap();
    assert_has(&run("login").await.unwrap(), &[&account, "the context cert"]);
    assert_has(&run("get cluster cluster1").await.unwrap(), &["cluster1"]);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    let saved = std::fs::read_to_string(&file).unwrap();
    assert!(saved.contains(r#""version": 1"#) && !saved.contains("token") && !saved.contains("PRIVATE"));

    // The printed token works on its own, and from a kubeconfig.
    let token = run("context token").await.unwrap().trim().to_owned();
    run(&format!("login {hub} --token {token} --context pasted")).await.unwrap();
    kubeconfig["users"][0]["user"] = json!({"token": token});
    save(&kubeconfig);
    run(&format!("login {hub} --kubeconfig kube --context own")).await.unwrap();
    run("context use pasted").await.unwrap();
    assert_has(&run("context list").await.unwrap(), &["* pasted", &account]);
    for args in ["get cluster cluster1", "get cluster cluster1 --context own"] {
        run(args).await.unwrap();
    }

    // A context's namespace is the default for whatever names no namespace, and a login keeps it.
    run("context use pasted -n cli-usual").await.unwrap();
    run("login").await.unwrap();
    sandbox.hub().kubectl(["create", "namespace", "cli-usual"]).await.unwrap();
    for (flags, namespace) in [("", "cli-usual"), (" -n default", "default"), (" --context own", "default")] {
        let said = run(&format!("apply -f {ROOT}/examples/hello.yaml --dry-run{flags}")).await.unwrap();
        assert_has(&said, &[&format!("placement {namespace}/production")]);
    }
    assert_has(&run("describe app absent").await.unwrap_err(), &["no app absent in cli-usual"]);

    // A saved token goes to no other server, and another cluster's token goes to no saved server.
    assert_has(&run(&format!("get clusters {hub}")).await.unwrap_err(), &["set WINDROSE_TOKEN"]);
    kubeconfig["clusters"][0]["cluster"]["server"] =
        json!(format!("https://{}", sandbox.clusters()[0].address()));
    save(&kubeconfig);
    assert_has(&run("get clusters --context own").await.unwrap_err(), &["no longer points at"]);

    run("context delete pasted").await.unwrap();
    assert!(!std::fs::read_to_string(&file).unwrap().contains(&token));
}
