//! Of an operator's replicas one has every installation, and another goes on where it stopped.

use std::collections::BTreeMap;

use anyhow::ensure;
use serde_json::{Value, json};
use windrose_sandbox::{ControlPlane, Controllers, Jaeger, Lab, Process};

use super::sees;
use crate::operator::prepare_operator;
use crate::support::{Rest, eventually};
use crate::telemetry::trace::{Trace, id_of_generation};

const INSTALLATIONS: usize = 2;

#[tokio::test]
async fn the_operator_goes_to_three_replicas_and_back() {
    let lab = Lab::new().unwrap();
    let (plane, jaeger) =
        tokio::try_join!(ControlPlane::start(&lab, "home", &[], Controllers::None), Jaeger::start(&lab))
            .unwrap();
    let start = async || {
        jaeger.collect_from(prepare_operator(&lab, &plane, "agent", &[]).await).start().await.unwrap()
    };
    let mut replicas = vec![start().await];
    let mut load = Load { plane: &plane, version: 0, made: None };
    load.wave().await;
    a_change_is_a_trace(&plane, &jaeger).await;

    let (second, third, ()) = tokio::join!(start(), start(), load.wave());
    replicas.extend([second, third]);
    for is_killed in [true, false] {
        let working = replicas.swap_remove(the_one_that_works(&replicas, &mut load).await);
        if is_killed {
            working.kill();
        } else {
            assert!(working.stop().await.unwrap().success());
        }
        load.wave().await;
    }
    sees(&replicas[0], 1).await;
}

async fn the_one_that_works(replicas: &[Process], load: &mut Load<'_>) -> usize {
    for replica in replicas {
        sees(replica, replicas.len()).await;
    }
    // It gives a pass that a former owner had begun the time to end.
    load.wave().await;
    let counts = || futures::future::join_all(replicas.iter().map(reconciles));
    let before = counts().await;
    load.wave().await;
    eventually(async || {
        let after = counts().await;
        let working: Vec<_> = (0..replicas.len()).filter(|&it| after[it] > before[it]).collect();
        ensure!(working.len() == 1, "the reconciles went from {before:?} to {after:?}");
        Ok(working[0])
    })
    .await
}

async fn reconciles(replica: &Process) -> f64 {
    replica.metric("windrose_reconciles_total", &[]).await.unwrap_or_default()
}

async fn a_change_is_a_trace(plane: &ControlPlane, jaeger: &Jaeger) {
    let path = "/apis/operator.open-cluster-management.io/v1/klusterlets/scaled-0";
    let id = id_of_generation(&Rest::of(plane).get(path).await.unwrap());
    let (pass, write) = ("operator: reconcile Klusterlet", "operator: PATCH deployments");
    eventually(async || {
        let trace = Trace::read(jaeger, &id).await?;
        assert_eq!(trace.path_to(write)?, [pass, write]);
        assert_eq!(trace.span(pass)?.tag("windrose.name"), "scaled-0");
        Ok(())
    })
    .await;
}

struct Load<'a> {
    plane: &'a ControlPlane,
    version: usize,
    /// The uid of each Deployment, by its namespace and name.
    made: Option<BTreeMap<String, Value>>,
}

impl Load<'_> {
    /// Gives each installation a new image, and checks that it reaches the very Deployments of the first wave.
    async fn wave(&mut self) {
        self.version += 1;
        let (image, rest) = (format!("scaled:{}", self.version), Rest::of(self.plane));
        let klusterlet = |number| {
            let spec = json!({"image": image, "namespace": format!("open-cluster-management-scaled-{number}"),
                              "clusterName": format!("scaled-{number}"), "deployOption": {"mode": "Singleton"}});
            json!({"apiVersion": "operator.open-cluster-management.io/v1", "kind": "Klusterlet",
                   "metadata": {"name": format!("scaled-{number}")}, "spec": spec})
        };
        eventually(async || self.plane.apply((0..INSTALLATIONS).map(klusterlet)).await).await;
        let found = eventually(async || {
            let mut found = BTreeMap::new();
            for deployment in rest.list("/apis/apps/v1/deployments").await? {
                let metadata = &deployment["metadata"];
                let place = format!("{}/{}", metadata["namespace"], metadata["name"]);
                if place.contains("scaled") {
                    let running = &deployment["spec"]["template"]["spec"]["containers"][0]["image"];
                    ensure!(*running == image, "{place} has {running}");
                    found.insert(place, metadata["uid"].clone());
                }
            }
            ensure!(found.len() == INSTALLATIONS, "there are {found:?}");
            Ok(found)
        })
        .await;
        assert_eq!(self.made.get_or_insert_with(|| found.clone()), &found);
    }
}
