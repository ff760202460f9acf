//! Replaces the release's processes with today's, under running workloads and in the middle of a rollout.

use std::path::Path;
use windrose_api::work::WorkDriver;

use super::scenario::Scenario;
use super::{release_binary, start_release};
use crate::support::BINARY;

#[derive(Clone, Copy)]
enum UpgradeTarget {
    Hub,
    Agents,
}

#[tokio::test]
#[ignore = "needs the release's binary, in WINDROSE_RELEASE_BINARY"]
async fn the_hub_goes_first_under_the_driver_kube() {
    upgrade(WorkDriver::Kube, [UpgradeTarget::Hub, UpgradeTarget::Agents]).await;
}

#[tokio::test]
#[ignore = "needs the release's binary, in WINDROSE_RELEASE_BINARY"]
async fn the_agents_go_first_under_the_driver_kube() {
    upgrade(WorkDriver::Kube, [UpgradeTarget::Agents, UpgradeTarget::Hub]).await;
}

#[tokio::test]
#[ignore = "needs the release's binary, in WINDROSE_RELEASE_BINARY"]
async fn the_hub_goes_first_under_the_driver_broker() {
    upgrade(WorkDriver::Broker, [UpgradeTarget::Hub, UpgradeTarget::Agents]).await;
}

#[tokio::test]
#[ignore = "needs the release's binary, in WINDROSE_RELEASE_BINARY"]
async fn the_agents_go_first_under_the_driver_broker() {
    upgrade(WorkDriver::Broker, [UpgradeTarget::Agents, UpgradeTarget::Hub]).await;
}

async fn upgrade(driver: WorkDriver, [first, second]: [UpgradeTarget; 2]) {
    let release = release_binary();
    let sandbox = start_release(&release, driver).await;
    let scenario = Scenario { sandbox: &sandbox, clusters: sandbox.clusters() };
    scenario.roll_out_with(&release).await;
    let before = scenario.snapshot().await;

    upgrade_one(&scenario, first).await;
    scenario.deploy_another_app(&release).await;
    before.assert_same(&scenario.snapshot().await, |key| key.contains("later"));

    upgrade_one(&scenario, second).await;
    before.assert_same(&scenario.snapshot().await, |key| key.contains("later"));
    scenario.continue_rollouts(&before).await;
}

async fn upgrade_one(scenario: &Scenario<'_>, target: UpgradeTarget) {
    let sandbox = scenario.sandbox;
    match target {
        UpgradeTarget::Hub => {
            sandbox.upgrade_hub(Path::new(BINARY)).await.unwrap();
            scenario.wait_for_hub().await;
        }
        UpgradeTarget::Agents => {
            for agent in sandbox.agents() {
                agent.stop().await.unwrap();
            }
            scenario.edit_probes().await;
            sandbox.upgrade_agents(Path::new(BINARY)).await.unwrap();
            scenario.wait_for_agents().await;
        }
    }
}
