//! The protocol as a client sees it, and what an agent is not allowed to do.

use std::time::Duration;

use anyhow::Context;
use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};
use tokio::time::timeout;
use tonic::Code;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};
use windrose_api::work::WorkDriver;
use windrose_certs::{CertificateAuthority, PrivateKey, Subject};
use windrose_cloudevents::resync::{KnownVersion, SpecResync};
use windrose_cloudevents::work::{Delivery, StatusReport, WorkPresence};
use windrose_cloudevents::{self as cloudevents, Action, DataType, Event};
use windrose_proto::cloudevents::cloud_event_service_client::CloudEventServiceClient;
use windrose_proto::cloudevents::{PublishRequest, SubscriptionRequest};

use super::{agent_of, client};
use crate::agent::case::{Case, Work, requests};
use crate::agent::drivers::Driver;
use crate::agent::objects::RBAC_API;
use crate::support::{WAIT_TIMEOUT, condition, eventually};

/// A report on the work, with one condition that holds.
async fn report(case: &Case, work: &Work<'_>, condition: &str) -> StatusReport {
    let metadata = case.hub.get(&work.object).await["metadata"].take();
    let generation = metadata["generation"].as_i64().unwrap();
    let condition = json!({"type": condition, "status": "True", "reason": "Said", "message": "",
                           "observedGeneration": generation, "lastTransitionTime": "2026-01-01T00:00:00Z"});
    StatusReport {
        uid: metadata["uid"].as_str().unwrap().to_owned(),
        generation,
        metadata: serde_json::from_value(metadata).unwrap(),
        source: "hub".to_owned(),
        sequence: StatusReport::next_sequence(),
        status: serde_json::from_value(json!({"conditions": [condition]})).unwrap(),
    }
}

#[tokio::test]
async fn over_grpc_an_agent_sees_and_reports_for_its_own_cluster_only() {
    let own = Case::new(Driver::Grpc, "own").await;
    let other = Case::new(Driver::Grpc, "other").await;
    let mine = own.work(&[&own.map("a", "1")], json!({})).await;
    let theirs = other.work(&[&other.map("a", "secret")], json!({})).await;
    let grpc = client(&own.driver_config());
    let forged = report(&other, &theirs, "Applied").await;
    let subscribe = async |cluster| grpc.subscribe(&agent_of(cluster), DataType::Works).await;
    let publish = async |event: Event| grpc.publish(event).await.err().map(|error| error.code());

    assert_eq!(subscribe(other.name).await.err().unwrap().code(), Code::PermissionDenied);
    assert_eq!(subscribe("").await.err().unwrap().code(), Code::InvalidArgument);
    for token in ["", "unknown"] {
        let stranger = client(&own.world.brokers.grpc_config(own.server(), token));
        let refusal = stranger.subscribe(&agent_of(own.name), DataType::Works).await.err().unwrap();
        assert_eq!(refusal.code(), Code::Unauthenticated);
    }
    let listing = SpecResync::new(vec![KnownVersion::new(&forged.uid, 0)], false);
    for event in
        [forged.event(Action::Update, "me", other.name), listing.event(DataType::Works, "me", other.name)]
    {
        assert_eq!(publish(event).await, Some(Code::PermissionDenied));
    }
    // Under the agent's own cluster name, the other cluster's work is not found, whatever the metadata says.
    assert_eq!(publish(forged.event(Action::Update, "me", own.name)).await, None);
    assert_eq!(other.hub.get(&theirs.object).await["status"], Value::Null);
    let mut events = subscribe(own.name).await.unwrap();
    assert_eq!(publish(listing.event(DataType::Works, "me", own.name)).await, None);
    let honest = report(&own, &mine, "Applied").await;
    let mut received = Vec::new();
    while received.len() < 2 {
        let event = timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap();
        received.extend(
            Delivery::of(&event)
                .ok()
                .map(|delivery| (delivery.uid, delivery.presence, delivery.spec.is_some())),
        );
    }
    assert_eq!(
        received,
        [(forged.uid, WorkPresence::Vanished, false), (honest.uid.clone(), WorkPresence::Live, true)]
    );

    // An agent cannot send a spec, or take a live work's finalizer away.
    let spec = Delivery::vanished(&honest.uid, None, 1).event(Action::Update, "me", own.name);
    assert_eq!(publish(spec).await, Some(Code::InvalidArgument));
    assert_eq!(
        publish(report(&own, &mine, "Deleted").await.event(Action::Update, "me", own.name)).await,
        None
    );
    assert_eq!(publish(honest.event(Action::Update, "me", own.name)).await, None);
    let stored = own.hub.get(&mine.object).await;
    assert!(condition(&stored, "Applied").starts_with("True Said"), "{stored}");
    assert_eq!(stored["metadata"]["finalizers"].as_array().unwrap().len(), 1);

    // A status of an earlier generation is dropped.
    let late = report(&own, &mine, "Degraded").await;
    mine.set_manifests(&[&own.map("a", "2")]).await;
    assert_eq!(publish(late.event(Action::Update, "me", own.name)).await, None);
    assert_eq!(own.hub.get(&mine.object).await["status"], stored["status"]);
}

#[tokio::test]
async fn what_rbac_grants_costs_no_review_and_ends_with_its_binding() {
    let case = Case::new(Driver::Grpc, "bound").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let role = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "windrose-agent"});
    let subjects = json!([{"kind": "Group", "name": "bound"}]);
    let binding =
        case.object(RBAC_API, "RoleBinding", "bound", json!({"roleRef": role, "subjects": subjects}));
    case.hub.create(&binding).await;
    // With no Lease, the broker creates nothing but reviews.
    let process_spec =
        || brokers.replica(address, case.world.broker.kubeconfig()).args(["--disable-leader-election"]);
    let replica = process_spec().start().await.unwrap();
    let reviews = async |process: &_| requests(process, &["POST"]).await;
    let connect = |mut config: Value| {
        (config["url"], config["caFile"]) = (json!(address), json!(brokers.serving.ca_file));
        client(&brokers.file(&config.to_string()))
    };
    let member_of = |group: &str, token: Option<&str>| {
        let [signer, signer_key] = brokers.signer.each_ref().map(|path| std::fs::read(path).unwrap());
        let key = PrivateKey::generate().unwrap();
        let hour = SignedDuration::from_hours(1);
        let subject = Subject { user: "someone".into(), groups: vec![group.into()], units: Vec::new() };
        let request = key.request(&subject, &[]).unwrap();
        let signer = CertificateAuthority::parse(&signer, &signer_key);
        let issued = signer.unwrap().issue_for(request.as_bytes(), &[], Timestamp::now(), hour).unwrap();
        let [certificate, key] = [issued, key.to_pem()].map(|pem| brokers.file(&pem));
        connect(json!({"clientCertFile": certificate, "clientKeyFile": key, "token": token}))
    };
    let grpc = member_of("bound", None);
    let role = agent_of(case.name);
    let mut events = grpc.subscribe(&role, DataType::Works).await.unwrap();
    let mut twin = member_of("bound", None).subscribe(&role, DataType::Works).await.unwrap();
    let work = case.work(&[&case.map("a", "1")], json!({})).await;
    for stream in [&mut events, &mut twin] {
        let event = timeout(WAIT_TIMEOUT, stream.next()).await.unwrap().unwrap();
        assert_eq!((event.kind, &*event.source), (DataType::Works.spec(Action::Create), "kube"));
    }
    let applied = report(&case, &work, "Applied").await.event(Action::Update, "me", case.name);
    grpc.publish(applied.clone()).await.unwrap();
    assert_eq!(reviews(&replica).await, 0);
    // Another authorizer may allow what no binding does.
    let refusal = member_of("unbound", None).subscribe(&role, DataType::Works).await.err().unwrap();
    assert_eq!(refusal.code(), Code::PermissionDenied);
    assert_eq!(reviews(&replica).await, 1);
    // The certificate counts only if the token is no good.
    let nobody = case.world.hub.service_account(case.name, "nobody").await.unwrap();
    for (token, code) in [(nobody.token(), Some(Code::PermissionDenied)), ("expired", None)] {
        let outcome = member_of("bound", Some(token)).subscribe(&role, DataType::Works).await;
        assert_eq!(outcome.err().map(|error| error.code()), code);
    }

    replica.kill();
    let replica = process_spec().args(["--always-review-access"]).start().await.unwrap();
    let mut events = eventually(async || Ok(grpc.subscribe(&role, DataType::Works).await?)).await;
    grpc.publish(applied.clone()).await.unwrap();
    assert_eq!(reviews(&replica).await, 3, "watch, update, which the role lacks, and patch");

    // Not even a grant that a review has given outlasts it.
    case.hub.delete(&binding).await;
    let refusal =
        eventually(async || grpc.publish(applied.clone()).await.err().context("it may report")).await;
    work.set_manifests(&[&case.map("a", "2")]).await;
    assert_eq!([refusal.code(), events.next().await.unwrap_err().code()], [Code::PermissionDenied; 2]);

    // A token's file is read for each call.
    let file = brokers.file("expired");
    let grpc = connect(json!({"tokenFile": file}));
    assert_eq!(grpc.subscribe(&role, DataType::Works).await.err().unwrap().code(), Code::Unauthenticated);
    std::fs::write(&file, format!("{}\n", case.on_hub.token())).unwrap();
    grpc.subscribe(&role, DataType::Works).await.unwrap();
}

#[tokio::test]
async fn a_silent_stream_ends_with_its_binding() {
    let case = Case::new(Driver::Grpc, "withdrawn").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let replica = brokers.replica(address, case.world.broker.kubeconfig());
    let _replica = replica.flag("--broker-heartbeat-interval", "50ms").start().await.unwrap();
    let mut events = client(&case.driver_config_for(address))
        .subscribe(&agent_of(case.name), DataType::Works)
        .await
        .unwrap();
    case.hub.delete(&case.object(RBAC_API, "RoleBinding", "windrose-agent", json!({}))).await;
    assert_eq!(
        timeout(WAIT_TIMEOUT, events.next()).await.unwrap().unwrap_err().code(),
        Code::PermissionDenied
    );
}

#[tokio::test]
async fn over_mqtt_the_topic_decides_whose_report_it_is() {
    let own = Case::new(Driver::Mqtt, "own").await;
    let other = Case::new(Driver::Mqtt, "other").await;
    let mine = own.work(&[&own.map("a", "1")], json!({})).await;
    let theirs = other.work(&[&other.map("a", "1")], json!({})).await;
    let driver = cloudevents::DriverConfig::load(WorkDriver::Mqtt, &own.driver_config()).unwrap();
    let (publisher, _inbox) = driver.connect(&agent_of(own.name)).await.unwrap();
    let forged = report(&other, &theirs, "Applied").await;
    let honest = report(&own, &mine, "Applied").await;
    for (report, cluster) in [(&forged, other.name), (&forged, own.name), (&honest, own.name)] {
        publisher.publish(report.event(Action::Update, "me", cluster)).await.unwrap();
    }
    mine.until("Applied", "True Said").await;
    let untouched = other.hub.get(&theirs.object).await;
    assert_eq!([&untouched["status"], &untouched["metadata"]["finalizers"]], [&Value::Null; 2]);
}

#[tokio::test]
async fn a_stream_is_confirmed_at_once_and_has_heartbeats() {
    let case = Case::new(Driver::Grpc, "beating").await;
    let brokers = &case.world.brokers;
    let address = case.world.process_group.reserve_address().unwrap();
    let replica = brokers.replica(address, case.world.broker.kubeconfig());
    let replica = replica.flag("--broker-heartbeat-interval", "50ms").start().await.unwrap();
    let tls = ClientTlsConfig::new()
        .ca_certificate(Certificate::from_pem(std::fs::read(&brokers.serving.ca_file).unwrap()));
    let channel =
        Endpoint::new(format!("https://{address}")).unwrap().tls_config(tls).unwrap().connect().await;
    let cluster_name = case.name.to_owned();
    let data_type = DataType::Works.name().to_owned();
    let mut raw =
        CloudEventServiceClient::with_interceptor(channel.unwrap(), |mut outgoing: tonic::Request<()>| {
            outgoing
                .metadata_mut()
                .insert("authorization", format!("Bearer {}", case.on_hub.token()).parse().unwrap());
            Ok(outgoing)
        });
    let no_status = Event::new(DataType::Works.status(Action::Update), "me", case.name);
    for event in [None, Some(Event::heartbeat()), Some(no_status.into())] {
        assert_eq!(raw.publish(PublishRequest { event }).await.unwrap_err().code(), Code::InvalidArgument);
    }
    let request = SubscriptionRequest { cluster_name, data_type, source: String::new() };
    let of_events = SubscriptionRequest { data_type: DataType::Events.name().into(), ..request.clone() };
    assert_eq!(raw.subscribe(of_events).await.unwrap_err().code(), Code::InvalidArgument);
    let response = raw.subscribe(request).await.unwrap();
    assert_eq!(response.metadata().get_all("subscription-id").iter().count(), 1);
    let beat = response.into_inner().message().await.unwrap().unwrap();
    assert_eq!(
        (&*beat.r#type, beat.attributes.len()),
        ("io.open-cluster-management.cloudevents.heartbeat", 0)
    );
    assert_eq!((&*beat.spec_version, beat.id.len(), &*beat.source, beat.binary_data), ("1.0", 36, "", None));

    // A client that misses them gives the stream up.
    let mut config = cloudevents::config::GrpcConfig::load(&case.driver_config_for(address)).unwrap();
    config.server_healthiness_timeout = Some(Duration::from_millis(200));
    let patient = cloudevents::GrpcClient::new(config.into()).unwrap();
    let mut events = patient.subscribe(&agent_of(case.name), DataType::Works).await.unwrap();
    replica.pause().unwrap();
    assert!(events.next().await.unwrap_err().message().contains("heartbeats have stopped"));
}
