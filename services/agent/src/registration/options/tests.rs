use windrose_api::addon::KubeClientDriver;
use windrose_api::cluster::GRPC_SIGNER;
use windrose_api::work::WorkDriver;
use windrose_certs::{BrokerEndpoint, JoinToken};

use crate::options::Feature;
use crate::registration::testing::{Server, options};

#[test]
fn the_defaults_are_those_of_open_cluster_management() {
    let all = options("");
    let own = &all.registration;
    let addons = format!("{:?}", all.addons);
    assert_eq!(own.hub_kubeconfig_dir.to_str(), Some("/spoke/hub-kubeconfig"));
    assert_eq!((own.max_custom_cluster_claims, own.hub_connection_timeout_seconds), (20, 600));
    assert!(own.certificate_seconds().is_none() && !own.uses_broker());
    assert_eq!(all.addons.driver(own), KubeClientDriver::Csr);
    assert!(addons.contains("token_seconds: 31536000"), "{addons}");
    assert!(
        [Feature::ClusterClaim, Feature::AddonManagement].iter().all(|&feature| all.work.is_enabled(feature))
    );
    let off = [Feature::ClusterProperty, Feature::MultipleHubs, Feature::V1beta1CSRAPICompatibility];
    assert!(!off.iter().any(|&feature| all.work.is_enabled(feature)));

    let given = options("--client-cert-expiration-seconds=3600 --max-custom-cluster-claims=5").registration;
    assert_eq!((given.certificate_seconds(), given.max_custom_cluster_claims), (Some(3600), 5));
    given.validate(&all.work).unwrap();
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    for (flags, says) in [
        ("--spoke-cluster-name=a.b", "--spoke-cluster-name a.b must be a namespace's name"),
        ("--agent-id=a:b", "--agent-id must be text with no colon"),
        ("--client-cert-expiration-seconds=3599", "must be 0 or at least 3600"),
        ("--spoke-external-server-urls=http://a", "does not begin with https://"),
        ("--registration-auth=awsirsa", "awsirsa (AWS IAM) is not supported"),
        ("--feature-gates=MultipleHubs=true --bootstrap-kubeconfigs=one", "needs two or more"),
        ("--bootstrap-kubeconfigs=one,two", "needs --feature-gates=MultipleHubs=true"),
    ] {
        let error = Server::new(|_, _| None).registration(&options(flags)).err().unwrap().to_string();
        assert!(error.contains(says), "{flags}: {error}");
    }
}

#[test]
fn a_join_token_that_names_a_broker_needs_no_other_flag() {
    let broker = Some(BrokerEndpoint { address: "broker.invalid:443".into(), ca: "b".into() });
    let join_token =
        JoinToken { server: "https://hub.invalid".into(), ca: "c".into(), token: "t".into(), broker };
    let mut all = options("");
    all.registration.join = Some(join_token.encode());
    assert_eq!(all.registration.hubs(false).unwrap()[0].signer(), GRPC_SIGNER);
    assert_eq!(all.work_source().unwrap().0, WorkDriver::Grpc);
    assert_eq!(all.addons.driver(&all.registration), KubeClientDriver::Token);
}
