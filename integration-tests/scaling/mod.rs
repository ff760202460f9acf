//! Every service gains and loses replicas under load.
//!
//! Throughout, the load's history is checked for duplicate, lost and wrongly deleted works, and every call
//! through the gateway must succeed. The benchmark `takeover` measures how long a takeover takes.

mod load;
mod operator;
mod stateless;

use anyhow::{Context, ensure};
use futures::future::{join_all, try_join_all};
use windrose_api::HubService;
use windrose_sandbox::{Options, Process, ReplicaStatus, Sandbox, Traffic, gateway_backends};

use self::load::Load;
use crate::support::{BINARY, eventually};

/// A wave brings each service at least one new key, which misses a given replica two times in three.
const MAX_WAVES: usize = 40;

#[tokio::test]
async fn each_service_goes_to_three_replicas_and_back() {
    let options = Options { clusters: 1, proxies: true, broker: true, ..Options::new(BINARY) };
    let sandbox = &Sandbox::start(&options, |_| {}).await.unwrap();
    let mut load = Load::new(sandbox).await;
    let cases = async {
        load.wave().await;
        tokio::join!(load.wave(), scale_all(sandbox, 3));
        let busiest = every_replica_gets_a_share(sandbox, &mut load).await;
        a_replica_that_is_cut_off_stands_down_and_comes_back(sandbox, &mut load, &busiest).await;
        a_broker_that_is_cut_off_is_unready_until_it_has_listed_again(sandbox).await;
        let busiest = every_replica_gets_a_share(sandbox, &mut load).await;
        let victims = [busiest, vec![broker_in_use(sandbox).await]].concat();
        the_others_take_over_from_a_killed_replica(sandbox, &mut load, &victims).await;
        tokio::join!(load.wave(), scale_all(sandbox, 1));
    };
    tokio::select! {
        () = load::keep_calling(sandbox) => {}
        () = Box::pin(cases) => {}
    }
    for process in sandbox.processes() {
        assert!(process.exit_status().is_none_or(|status| status.success()), "{} failed", process.name());
    }
    load.end().await;
}

async fn scale_all(sandbox: &Sandbox, count: usize) {
    let components = gateway_backends().chain([HubService::Broker]);
    let replicas = try_join_all(components.map(|component| sandbox.scale(component, count))).await.unwrap();
    assert!(replicas.iter().all(|replicas| replicas.len() == count), "{replicas:?}");
    all_see_replica_count(sandbox, count).await;
}

/// Returns the replica of each service that did the most in the last wave, and so has keys that the next
/// one touches.
async fn every_replica_gets_a_share<'a>(sandbox: &'a Sandbox, load: &mut Load<'_>) -> Vec<&'a Process> {
    let first = replicas(sandbox).await.concat();
    for _ in 0..MAX_WAVES {
        let before = replicas(sandbox).await;
        load.wave().await;
        let after = replicas(sandbox).await;
        if after.concat().iter().zip(&first).all(|(now, first)| now.reconciles > first.reconciles) {
            let busiest = |(after, before): (&Vec<ReplicaStatus>, &Vec<ReplicaStatus>)| {
                let most =
                    after.iter().zip(before).max_by_key(|(now, then)| now.reconciles - then.reconciles);
                sandbox.process(&most.unwrap().0.name).unwrap()
            };
            return after.iter().zip(&before).map(busiest).collect();
        }
    }
    panic!("some replica got no work: from {first:?} to {:?}", replicas(sandbox).await);
}

/// The broker shares out connections, and not keys. Returns a replica to which an agent has a stream.
async fn broker_in_use(sandbox: &Sandbox) -> &Process {
    eventually(async || {
        let brokers = sandbox.replicas(HubService::Broker).await;
        let used = brokers.iter().find(|broker| broker.streams > 0).context("no agent has a stream")?;
        Ok(sandbox.process(&used.name).unwrap())
    })
    .await
}

async fn the_others_take_over_from_a_killed_replica(
    sandbox: &Sandbox,
    load: &mut Load<'_>,
    victims: &[&Process],
) {
    victims.iter().for_each(|victim| victim.kill());
    load.wave().await;
    all_see_replica_count(sandbox, 2).await;
    scale_all(sandbox, 3).await;
}

async fn a_replica_that_is_cut_off_stands_down_and_comes_back(
    sandbox: &Sandbox,
    load: &mut Load<'_>,
    victims: &[&Process],
) {
    let set_links = |traffic| {
        victims.iter().for_each(|victim| sandbox.proxy(victim.name()).unwrap().set_traffic(traffic));
    };
    let counts =
        || try_join_all(victims.iter().map(|victim| victim.metric("windrose_reconciles_total", &[])));
    set_links(Traffic::Cut);
    load.wave().await;
    for victim in victims {
        eventually(async || {
            ensure!(victim.metric("windrose_replicas", &[]).await? == 0.0, "{} has a share", victim.name());
            ensure!(victim.admin_get("/readyz").await.is_err(), "{} is ready", victim.name());
            Ok(())
        })
        .await;
        victim.admin_get("/healthz").await.unwrap();
    }
    let stood_down = counts().await.unwrap();
    load.wave().await;
    assert_eq!(counts().await.unwrap(), stood_down);

    let reads_before = join_all(victims.iter().map(|victim| fleet_reads(victim))).await;
    set_links(Traffic::Flowing);
    let comes_back = async |(victim, before): (&&Process, f64)| {
        victim.ready().await.unwrap();
        // A listing, or the watch that follows one.
        assert!(fleet_reads(victim).await > before, "{} is ready with what it knew before", victim.name());
    };
    join_all(victims.iter().zip(reads_before).map(&comes_back)).await;
    all_see_replica_count(sandbox, 3).await;
}

async fn a_broker_that_is_cut_off_is_unready_until_it_has_listed_again(sandbox: &Sandbox) {
    let broker = sandbox.process("broker-3").unwrap();
    let link = sandbox.proxy("broker-3").unwrap();
    link.set_traffic(Traffic::Cut);
    eventually(async || {
        ensure!(broker.admin_get("/readyz").await.is_err(), "the broker is ready");
        Ok(())
    })
    .await;
    let before = fleet_reads(broker).await;
    link.set_traffic(Traffic::Flowing);
    broker.ready().await.unwrap();
    assert!(fleet_reads(broker).await > before, "the broker is ready with what it knew before");
}

/// How often the replica has read the clusters, or in the case of `status` their works.
async fn fleet_reads(replica: &Process) -> f64 {
    let resource = if replica.name().starts_with("status") { "manifestworks" } else { "managedclusters" };
    let labels = [("method", "GET"), ("resource", resource), ("code", "200")];
    replica.metric("windrose_kubernetes_requests_total", &labels).await.unwrap()
}

/// The replicas, grouped by service.
async fn replicas(sandbox: &Sandbox) -> Vec<Vec<ReplicaStatus>> {
    join_all(gateway_backends().map(|service| sandbox.replicas(service))).await
}

async fn all_see_replica_count(sandbox: &Sandbox, count: usize) {
    for ReplicaStatus { name, .. } in replicas(sandbox).await.concat() {
        wait_for_replica_count(sandbox.process(&name).unwrap(), count).await;
    }
}

/// Waits until the replica is ready, and shares the work among this many.
async fn wait_for_replica_count(replica: &Process, count: usize) {
    eventually(async || {
        replica.admin_get("/readyz").await?;
        let seen = replica.metric("windrose_replicas", &[]).await?;
        ensure!(seen == count as f64, "{} sees {seen} replicas", replica.name());
        Ok(())
    })
    .await;
}
