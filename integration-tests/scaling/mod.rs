//! Every service that reconciles gains and loses replicas under load.
//!
//! Throughout, the load's history is checked for duplicate, lost and wrongly deleted works, and every call
//! through the gateway must succeed. The benchmark `takeover` measures how long a takeover takes.

mod load;

use anyhow::ensure;
use futures::future::{join_all, try_join_all};
use windrose_sandbox::{Options, Process, Replica, SCALABLE, Sandbox, Traffic};

use self::load::Load;
use crate::support::{BINARY, eventually};

/// A wave brings each service at least one new key, which passes a given replica by two times in three.
const MAX_WAVES: usize = 40;

#[tokio::test]
async fn each_service_goes_to_three_replicas_and_back() {
    let options = Options { clusters: 1, links: true, ..Options::new(BINARY) };
    let sandbox = &Sandbox::start(&options, |_| {}).await.unwrap();
    let mut load = Load::new(sandbox).await;
    let cases = async {
        load.wave().await;
        tokio::join!(load.wave(), scale_all(sandbox, 3));
        let busiest = every_replica_gets_a_share(sandbox, &mut load).await;
        a_replica_that_is_cut_off_stands_down_and_comes_back(sandbox, &mut load, &busiest).await;
        let busiest = every_replica_gets_a_share(sandbox, &mut load).await;
        the_others_take_over_from_a_killed_replica(sandbox, &mut load, &busiest).await;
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
    let replicas = try_join_all(SCALABLE.map(|service| sandbox.scale(service, count))).await.unwrap();
    assert!(replicas.iter().all(|replicas| replicas.len() == count), "{replicas:?}");
    each_sees(sandbox, count).await;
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
            let busiest = |(after, before): (&Vec<Replica>, &Vec<Replica>)| {
                let most =
                    after.iter().zip(before).max_by_key(|(now, then)| now.reconciles - then.reconciles);
                sandbox.process(&most.unwrap().0.name).unwrap()
            };
            return after.iter().zip(&before).map(busiest).collect();
        }
    }
    panic!("some replica got no work: from {first:?} to {:?}", replicas(sandbox).await);
}

async fn the_others_take_over_from_a_killed_replica(
    sandbox: &Sandbox,
    load: &mut Load<'_>,
    victims: &[&Process],
) {
    victims.iter().for_each(|victim| victim.kill());
    load.wave().await;
    each_sees(sandbox, 2).await;
    scale_all(sandbox, 3).await;
}

async fn a_replica_that_is_cut_off_stands_down_and_comes_back(
    sandbox: &Sandbox,
    load: &mut Load<'_>,
    victims: &[&Process],
) {
    let set_links = |traffic| victims.iter().for_each(|it| sandbox.link(it.name()).unwrap().set(traffic));
    let counts = || try_join_all(victims.iter().map(|it| it.metric("windrose_reconciles_total", &[])));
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

    set_links(Traffic::Flowing);
    each_sees(sandbox, 3).await;
}

/// By service.
async fn replicas(sandbox: &Sandbox) -> Vec<Vec<Replica>> {
    join_all(SCALABLE.map(|service| sandbox.replicas(service))).await
}

/// Waits until every running replica is ready, and shares the work among this many.
async fn each_sees(sandbox: &Sandbox, count: usize) {
    eventually(async || {
        for Replica { name, ready, .. } in replicas(sandbox).await.concat() {
            let seen = sandbox.process(&name).unwrap().metric("windrose_replicas", &[]).await?;
            ensure!(ready && seen == count as f64, "{name} sees {seen} replicas, and ready is {ready}");
        }
        Ok(())
    })
    .await;
}
