//! `OperatorService` behind a gateway, over the certificates that the operator has issued.

use tonic::transport::{Certificate, Channel, ClientTlsConfig};
use tonic::{Code, Request};
use windrose_proto::v1::operator_service_client::OperatorServiceClient;
use windrose_proto::v1::watch_installations_response::Change;
use windrose_proto::v1::{ApplyInstallationRequest, GetInstallationRequest, WatchInstallationsRequest};

use super::hub::{HUB, MANAGER};
use super::*;

fn with_token<M>(token: &str, message: M) -> Request<M> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    request
}

pub(super) async fn an_installation_is_read_previewed_changed_and_watched(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
) {
    let rest = Rest::of(plane);
    let file = |name: &str| process_group.scratch().join(format!("gateway-{name}"));
    for (key, value) in secret_entries(&rest, &secret(HUB, "windrose-gateway-serving-cert")).await {
        std::fs::write(file(&key), value).unwrap();
    }
    let bundle = rest.get(&format!("/api/v1/namespaces/{HUB}/configmaps/ca-bundle-configmap")).await.unwrap();
    let bundle = bundle["data"]["ca-bundle.crt"].as_str().unwrap();
    std::fs::copy(process_group.issue_certificate("stranger").unwrap().ca_file, file("ca")).unwrap();

    let [backend, front] = [(); 2].map(|()| process_group.reserve_address().unwrap().to_string());
    let serve = |name, address| {
        let process_spec = process_group
            .windrose(name, Path::new(BINARY), ["serve", name])
            .unwrap()
            .flag("--listen", address);
        process_spec.flag("--tls-cert-file", file("tls.crt")).flag("--tls-private-key-file", file("tls.key"))
    };
    let nobody = plane.service_account(HUB, "windrose-operator").await.unwrap();
    let service = serve("operator", &backend).flag("--kubeconfig", nobody.kubeconfig());
    let gateway = serve("gateway", &front).flag("--backend", format!("operator=https://{backend}"));
    let gateway = gateway.flag("--backend-ca-file", file("ca")).flag("--tls-min-version", "VersionTLS13");
    let _processes = tokio::try_join!(service.start(), gateway.start()).unwrap();
    let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(bundle));
    let channel = Channel::from_shared(format!("https://{front}")).unwrap().tls_config(tls).unwrap();
    let mut client = OperatorServiceClient::new(channel.connect_lazy());
    let admin = plane.admin().token();

    let get = |token| with_token(token, GetInstallationRequest { name: "cluster-manager".into() });
    assert_eq!(client.get_installation(get(admin)).await.unwrap_err().code(), Code::Unavailable);
    // The gateway follows its bundle with no restart.
    std::fs::write(file("ca"), bundle).unwrap();
    let read = client.get_installation(get(admin)).await.unwrap().into_inner().installation.unwrap();
    assert!(!read.ready && read.progress.contains("admission"), "{read:?}");
    assert_eq!(
        client.get_installation(get(nobody.token())).await.unwrap_err().code(),
        Code::PermissionDenied
    );

    let apply = |spec: &Value, validate_only| {
        let document = installation("ClusterManager", "cluster-manager", spec).to_string();
        with_token(admin, ApplyInstallationRequest { document, validate_only })
    };
    let hosted = client.apply_installation(apply(&json!({"deployOption": {"mode": "Hosted"}}), false)).await;
    assert_eq!(hosted.unwrap_err().code(), Code::InvalidArgument);
    let spec =
        json!({"services": {"status": {"replicas": 2}, "gateway": {"autoscaling": {"maxReplicas": 4}}}});
    let changes = client.apply_installation(apply(&spec, true)).await.unwrap().into_inner().changes;
    let spelt = changes.iter().map(|change| {
        format!("{:?} {} {:?}", change.action(), change.object.as_ref().unwrap().kind, change.fields)
    });
    assert_eq!(
        spelt.collect::<Vec<_>>(),
        [r#"Update Deployment ["spec.replicas"]"#, "Create HorizontalPodAutoscaler []"]
    );
    assert_eq!(rest.get(MANAGER).await.unwrap()["spec"]["services"], Value::Null);

    let mut watch = client
        .watch_installations(with_token(admin, WatchInstallationsRequest::default()))
        .await
        .unwrap()
        .into_inner();
    assert_eq!(client.apply_installation(apply(&spec, false)).await.unwrap().into_inner().changes, changes);
    let reported = async {
        while !matches!(watch.message().await.unwrap().unwrap().change, Some(Change::Installation(watched))
            if watched.metadata.as_ref().unwrap().generation == 2 && watched.progress.contains("admission"))
        {
        }
    };
    tokio::time::timeout(crate::support::WAIT_TIMEOUT, reported).await.unwrap();
    rest.get(&format!("/apis/autoscaling/v2/namespaces/{HUB}/horizontalpodautoscalers/windrose-gateway"))
        .await
        .unwrap();
}
