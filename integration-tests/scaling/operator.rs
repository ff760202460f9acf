//! An operator's replicas share the installations out, and none harms what those have in common.

use std::collections::BTreeMap;

use anyhow::ensure;
use futures::future::join_all;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Controllers, Jaeger, Process, ProcessGroup, TcpProxy, Traffic};

use super::{MAX_WAVES, wait_for_replica_count};
use crate::operator::{
    CRDS, KLUSTERLETS, installation, prepare_operator, prepare_operator_behind, put_secret, wait_for_object,
    wait_until_gone,
};
use crate::support::{Rest, condition, eventually};
use crate::telemetry::trace::{Trace, id_of_generation};

const OPERATOR: &str = "windrose-agent-operator";
const ADDONS: &str = "/api/v1/namespaces/open-cluster-management-agent-addon";
const PULL_SECRET: &str = "open-cluster-management-image-pull-credentials";
const VERSION_ANNOTATION: &str = "operator.open-cluster-management.io/version";

#[tokio::test]
async fn the_operator_goes_to_three_replicas_and_back() {
    let process_group = ProcessGroup::new().unwrap();
    let (plane, jaeger) = tokio::try_join!(
        ControlPlane::start(&process_group, "home", &[], Controllers::None),
        Jaeger::start(&process_group)
    )
    .unwrap();
    let start = async || {
        jaeger
            .collect_from(prepare_operator(&process_group, &plane, "agent", &[]).await)
            .start()
            .await
            .unwrap()
    };
    let mut replicas = vec![a_replica_waits_while_it_is_refused(&process_group, &plane, &jaeger).await];
    put_secret(&plane, OPERATOR, PULL_SECRET, "key", "value").await;
    let mut load = Load {
        plane: &plane,
        rest: Rest::of(&plane),
        count: 1,
        version: 0,
        deployment_uids: BTreeMap::new(),
    };
    load.wave().await;
    a_change_is_a_trace(&load.rest, &jaeger).await;
    let common = shared_object_uids(&load.rest).await;

    let (second, third, ()) = tokio::join!(start(), start(), load.wave());
    replicas.extend([second, third]);
    each_replica_gets_a_share(&replicas, &mut load).await;
    one_of_several_gets_a_namespace(&load.rest).await;
    for is_killed in [true, false] {
        let working = replicas.swap_remove(writers(&replicas, &mut load).await[0]);
        if is_killed {
            working.kill();
        } else {
            assert!(working.stop().await.unwrap().success());
        }
        load.wave().await;
    }
    wait_for_replica_count(&replicas[0], 1).await;
    assert_eq!(shared_object_uids(&load.rest).await, common);

    let link = TcpProxy::to(&process_group, plane.address()).unwrap();
    replicas.push(
        prepare_operator_behind(Some(&link), &process_group, &plane, "agent", &[])
            .await
            .start()
            .await
            .unwrap(),
    );
    a_replica_stands_down_while_it_is_cut_off(&replicas[1], &link, &mut load).await;
    remove(&load.rest, (0..load.count).map(|number| format!("scaled-{number}"))).await;
    let metadata = load.rest.get(ADDONS).await.unwrap()["metadata"].take();
    assert!(metadata["deletionTimestamp"].is_string(), "the last to go left {metadata}");
    assert_eq!(load.rest.list("/api/v1/secrets").await.unwrap().len(), 1, "only the original is left");
    assert_eq!(
        load.rest.get(&applied_works_crd()).await.unwrap()["metadata"]["annotations"][VERSION_ANNOTATION],
        Value::Null
    );
}

/// An API server that is starting refuses everybody.
async fn a_replica_waits_while_it_is_refused(
    process_group: &ProcessGroup,
    plane: &ControlPlane,
    jaeger: &Jaeger,
) -> Process {
    let prepare = async || jaeger.collect_from(prepare_operator(process_group, plane, "agent", &[]).await);
    let process_specs = [prepare().await, prepare().await];
    plane.kubectl(["delete", "clusterrolebinding", OPERATOR]).await.unwrap();
    let account = format!("--as=system:serviceaccount:{OPERATOR}:{OPERATOR}");
    eventually(async || {
        ensure!(
            plane.kubectl(["get", "namespaces", &account]).await.is_err(),
            "it still has its permissions"
        );
        Ok(())
    })
    .await;
    let [waiting, stopped] = process_specs.map(|process_spec| process_spec.spawn().unwrap());
    for replica in [&waiting, &stopped] {
        eventually(async || {
            ensure!(replica.log().matches("cannot start yet").count() > 1, "{}", replica.log());
            Ok(())
        })
        .await;
        replica.admin_get("/healthz").await.unwrap();
        replica.admin_get("/readyz").await.unwrap_err();
    }
    assert!(stopped.stop().await.unwrap().success());
    drop(prepare().await);
    waiting.ready().await.unwrap();
    waiting
}

async fn a_replica_stands_down_while_it_is_cut_off(replica: &Process, link: &TcpProxy, load: &mut Load<'_>) {
    wait_for_replica_count(replica, 2).await;
    link.set_traffic(Traffic::Cut);
    eventually(async || {
        ensure!(replica.metric("windrose_replicas", &[]).await? == 0.0, "it has a share");
        ensure!(replica.admin_get("/readyz").await.is_err(), "it is ready");
        Ok(())
    })
    .await;
    // A reconcile that has begun may end during the first wave.
    load.wave().await;
    let reconciles = async || replica.metric("windrose_reconciles_total", &[]).await.unwrap();
    let stood_down = reconciles().await;
    load.wave().await;
    assert_eq!(reconciles().await, stood_down);
    link.set_traffic(Traffic::Flowing);
    wait_for_replica_count(replica, 2).await;
}

/// Adds installations until each replica has one.
async fn each_replica_gets_a_share(replicas: &[Process], load: &mut Load<'_>) {
    join_all(replicas.iter().map(|replica| wait_for_replica_count(replica, replicas.len()))).await;
    let counts = || join_all(replicas.iter().map(|replica| replica.metric("windrose_reconciles_total", &[])));
    let is_at_work = |replica: &Process| replica.log().contains("Deployment open-cluster-management-scaled");
    // The first replica had every installation, so what it has now shows only in a further wave.
    let first = writes(&replicas[0], "scaled");
    while writes(&replicas[0], "scaled") == first || !replicas.iter().all(is_at_work) {
        assert!(load.count < MAX_WAVES, "some replica got no installation");
        load.count += 1;
        load.install(load.count - 1..load.count).await;
    }
    let before = counts().await;
    let writers = writers(replicas, load).await;
    assert!((0..replicas.len()).all(|index| writers.contains(&index)), "{writers:?}");
    eventually(async || {
        for (before, now) in before.iter().zip(counts().await) {
            ensure!(now? > *before.as_ref().unwrap(), "a replica has counted no reconcile");
        }
        Ok(())
    })
    .await;
}

/// Makes a wave, and returns for each installation the one replica that took it there.
async fn writers(replicas: &[Process], load: &mut Load<'_>) -> Vec<usize> {
    join_all(replicas.iter().map(|replica| wait_for_replica_count(replica, replicas.len()))).await;
    let counts =
        |number| replicas.iter().map(|replica| writes(replica, &format!("scaled-{number}/"))).collect();
    let before: Vec<Vec<_>> = (0..load.count).map(counts).collect();
    load.wave().await;
    let writer = |(number, before): (usize, &Vec<usize>)| {
        let after: Vec<_> = counts(number);
        let writers: Vec<_> = (0..replicas.len()).filter(|&index| after[index] > before[index]).collect();
        assert_eq!(writers.len(), 1, "the writes of scaled-{number} went from {before:?} to {after:?}");
        writers[0]
    };
    before.iter().enumerate().map(writer).collect()
}

/// How often the replica has written a Deployment in a namespace `open-cluster-management-<namespace>…`.
fn writes(replica: &Process, namespace: &str) -> usize {
    replica.log().matches(&format!("Deployment open-cluster-management-{namespace}")).count()
}

/// Several Klusterlets are created at once. The winner writes the shared objects last, and is removed again.
async fn one_of_several_gets_a_namespace(rest: &Rest) {
    let names = ["a", "b", "c", "d"].map(String::from);
    let namespace = "open-cluster-management-contested";
    let spec = json!({"namespace": namespace, "deployOption": {"mode": "Singleton"}});
    join_all(names.iter().map(|name| rest.create(KLUSTERLETS, installation("Klusterlet", name, &spec))))
        .await;
    let losers = eventually(async || {
        let mut losers = Vec::new();
        for name in &names {
            let said = condition(&rest.get(&format!("{KLUSTERLETS}/{name}")).await?, "Applied");
            let has_lost = said.contains("belongs to the Klusterlet");
            ensure!(has_lost || said.starts_with("True"), "{name} says {said:?}");
            losers.extend(has_lost.then(|| name.clone()));
        }
        Ok(losers)
    })
    .await;
    let accounts = rest.list(&format!("/api/v1/namespaces/{namespace}/serviceaccounts")).await.unwrap();
    assert_eq!((losers.len(), accounts.len()), (names.len() - 1, 1), "{losers:?} lost");
    remove(rest, losers.clone()).await;
    remove(rest, names.into_iter().filter(|name| !losers.contains(name))).await;
}

/// All at once.
async fn remove(rest: &Rest, names: impl IntoIterator<Item = String>) {
    let paths = names.into_iter().map(|name| format!("{KLUSTERLETS}/{name}"));
    join_all(paths.map(async |path| {
        rest.delete(&path).await;
        wait_until_gone(rest, &path).await;
    }))
    .await;
}

fn applied_works_crd() -> String {
    format!("{CRDS}/appliedmanifestworks.work.open-cluster-management.io")
}

/// The uids of the add-ons' namespace, their pull secret, and a CRD that must still have its stamp.
async fn shared_object_uids(rest: &Rest) -> Vec<Value> {
    let paths = [ADDONS.to_owned(), format!("{ADDONS}/secrets/{PULL_SECRET}"), applied_works_crd()];
    let read = paths
        .iter()
        .map(|path| wait_for_object(rest, path, |live| live["metadata"]["deletionTimestamp"].is_null()));
    let all = join_all(read).await;
    assert!(all[2]["metadata"]["annotations"][VERSION_ANNOTATION].is_string());
    all.iter().map(|object| object["metadata"]["uid"].clone()).collect()
}

async fn a_change_is_a_trace(rest: &Rest, jaeger: &Jaeger) {
    let id = id_of_generation(&rest.get(&format!("{KLUSTERLETS}/scaled-0")).await.unwrap());
    let reconcile = "operator: reconcile Klusterlet";
    let write = "operator: PATCH deployments";
    eventually(async || {
        let trace = Trace::read(jaeger, &id).await?;
        assert_eq!(trace.path_to(write)?, [reconcile, write]);
        assert_eq!(trace.span(reconcile)?.tag("windrose.name"), "scaled-0");
        Ok(())
    })
    .await;
}

/// The Klusterlets that keep the operator busy.
struct Load<'a> {
    plane: &'a ControlPlane,
    rest: Rest,
    /// The number of installations, from `scaled-0` on.
    count: usize,
    version: usize,
    /// The uid of each Deployment, by its namespace and name.
    deployment_uids: BTreeMap<String, Value>,
}

impl Load<'_> {
    /// Gives each installation a new image.
    async fn wave(&mut self) {
        self.version += 1;
        self.install(0..self.count).await;
    }

    /// Applies the numbered Klusterlets, and waits until each has the image, in the one Deployment it began with.
    async fn install(&mut self, numbers: std::ops::Range<usize>) {
        let image = format!("scaled:{}", self.version);
        let klusterlet = |number| {
            let name = format!("scaled-{number}");
            let spec = json!({"image": image, "namespace": format!("open-cluster-management-{name}"),
                              "clusterName": name, "deployOption": {"mode": "Singleton"}});
            installation("Klusterlet", &name, &spec)
        };
        eventually(async || self.plane.apply(numbers.clone().map(klusterlet)).await).await;
        let found = eventually(async || {
            let mut found = BTreeMap::new();
            for deployment in self.rest.list("/apis/apps/v1/deployments").await? {
                let metadata = &deployment["metadata"];
                let place = format!("{}/{}", metadata["namespace"], metadata["name"]);
                if place.contains("scaled") {
                    let running = &deployment["spec"]["template"]["spec"]["containers"][0]["image"];
                    ensure!(*running == image, "{place} has {running}");
                    found.insert(place, metadata["uid"].clone());
                }
            }
            ensure!(found.len() == self.count, "there are {found:?}");
            Ok(found)
        })
        .await;
        for (place, uid) in found {
            assert_eq!(*self.deployment_uids.entry(place).or_insert_with(|| uid.clone()), uid);
        }
    }
}
