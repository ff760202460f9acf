use super::*;
use crate::resync::{SpecResync, StatusResync};
use crate::{Action, DataType, DriverConfig, Event, PeerRole};

const TOPICS: &str = "
topics:
  sourceEvents: sources/hub/clusters/+/sourceevents
  agentEvents: $share/all/sources/hub/clusters/+/agentevents
";

fn read<T>(content: impl AsRef<[u8]>, load: impl Fn(&Path) -> Result<T>) -> Result<T, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    load(file.path()).map_err(|error| format!("{error:#}"))
}

#[test]
fn a_file_is_read_as_go_writes_it_and_as_windows_saves_it() {
    let text = "url: hub:8090\ncaData: Y2E=\nclientCertData: \"\"\ntoken: \"\"\n\
                serverHealthinessTimeout: 2000000000\nkeepAliveConfig:\n  enable: true\n  time: 1m30s\nfuture: 1\n";
    for content in [text.to_owned(), format!("\u{feff}{}", text.replace('\n', "\r\n"))] {
        let config = read(content, GrpcConfig::load).unwrap();
        let stored = config.with_certificate("/d/tls.crt".as_ref(), "/d/tls.key".as_ref()).unwrap();
        for config in [config, read(stored, GrpcConfig::load).unwrap()] {
            assert_eq!((config.address().unwrap(), config.token.as_deref()), (("hub", 8090), None));
            let times = [config.server_healthiness_timeout, config.keep_alive_config.time];
            assert_eq!(times, [2, 90].map(|seconds| Some(Duration::from_secs(seconds))));
            assert!(config.certificates.is_enabled_for("localhost"), "a CA alone means TLS");
        }
    }
}

#[test]
fn a_mistake_is_named_and_no_secret_is_repeated() {
    let mqtt = |more: &str| format!("brokerHost: h\n{TOPICS}{more}");
    for (driver, text, complaint) in [
        ("grpc", String::new(), "url: an address is required"),
        ("grpc", "url: https://hub".into(), "HOST:PORT"),
        ("grpc", "url: h\ntoken: hunter2\ninsecure: true".into(), "a token needs TLS"),
        ("grpc", "url: h\ncaData: Y2E=\ninsecure: true".into(), "contradicts a CA"),
        ("grpc", "url: h\ntoken: hunter2\n  x: [".into(), "is not valid YAML"),
        ("grpc", "url: h\nclientKeyFile: k".into(), "given together"),
        ("grpc", "url: h\ncaFile: /missing/ca.crt".into(), "/missing/ca.crt"),
        ("grpc", "url: h\nserverHealthinessTimeout: soon".into(), "not a duration"),
        ("mqtt", "brokerHost: h".into(), "topics.sourceEvents must be like"),
        ("mqtt", mqtt("  agentBroadcast: clusters/#/agentbroadcast"), "topics.agentBroadcast"),
        ("mqtt", mqtt("pubQoS: 3"), "0, 1 or 2"),
        ("kube", String::new(), "dials no CloudEvents server"),
    ] {
        let error = read(text, |path| DriverConfig::load(driver.parse().unwrap(), path)).err().unwrap();
        assert!(error.contains(complaint) && !error.contains("hunter2"), "{error}");
    }
    assert_eq!(read(mqtt("password: 1234"), MqttConfig::load).unwrap().password.unwrap(), "1234");
}

#[test]
fn plain_text_is_for_loopback_unless_the_file_says_insecure() {
    for (settings, is_tls, port) in [
        ("brokerHost: mqtt.example.com", true, 8883),
        ("brokerHost: 10.0.0.1:1883", true, 1883),
        ("brokerHost: mqtt.example.com\ninsecure: true", false, 1883),
        ("brokerHost: localhost", false, 1883),
        ("brokerHost: '[::1]:7'", false, 7),
        ("brokerHost: 127.0.0.1\ncaData: Y2E=", true, 8883),
    ] {
        let config = read(format!("{settings}{TOPICS}"), MqttConfig::load).unwrap();
        let (host, found) = config.address().unwrap();
        assert_eq!((config.certificates.is_enabled_for(host), found), (is_tls, port), "{settings}");
    }
}

#[test]
fn each_side_publishes_where_the_other_listens() {
    let broadcasts =
        "  sourceBroadcast: sources/+/sourcebroadcast\n  agentBroadcast: clusters/+/agentbroadcast";
    let [plain, full] = ["", broadcasts]
        .map(|more| read(format!("brokerHost: h\n{TOPICS}{more}"), MqttConfig::load).unwrap().topics);
    let named = |id: &str| PeerRole::Source { id: id.into(), client_id: String::new() };
    let agent = PeerRole::Agent { cluster: "edge".into(), id: "a".into() };
    let source = named("hub");
    assert_eq!(
        full.filters(&agent).unwrap(),
        ["sources/hub/clusters/edge/sourceevents", "sources/+/sourcebroadcast"]
    );
    assert_eq!(plain.filters(&source).unwrap(), ["$share/all/sources/hub/clusters/+/agentevents"]);
    assert!(plain.filters(&named("other")).is_err());

    let spec = |cluster| Event::new(DataType::Works.spec(Action::Create), "hub", cluster);
    let specs = SpecResync::default().event(DataType::Works, "a", "edge");
    let statuses = StatusResync::new([]).event("hub", "");
    for (topics, role, event, expected) in [
        (&full, &source, &spec("edge"), Some("sources/hub/clusters/edge/sourceevents")),
        (&full, &source, &spec("edge/#"), None),
        (&full, &source, &statuses, Some("sources/hub/sourcebroadcast")),
        (&plain, &source, &statuses, None),
        (&full, &agent, &specs, Some("clusters/edge/agentbroadcast")),
        (&plain, &agent, &specs, Some("sources/hub/clusters/edge/agentevents")),
    ] {
        assert_eq!(topics.destination(role, event).ok().as_deref(), expected);
    }
    for topic in ["clusters/edge/agentbroadcast", "sources/hub/clusters/edge/agentevents"] {
        assert_eq!(Topics::cluster_of(topic), "edge");
    }
}

#[test]
fn a_topic_has_its_shape() {
    for (topic, is_valid) in [
        ("a/hub-1/b/edge-2/agentevents", true),
        ("a/+/b/+/agentevents", true),
        ("$share/group/a/hub/b/+/agentevents", true),
        ("a1/hub/b/+/agentevents", false),
        ("+/hub/b/+/agentevents", false),
        ("a/Hub/b/+/agentevents", false),
        ("a/hub/b//agentevents", false),
        ("a/hub/b/+/sourceevents", false),
        ("a/hub/b/+/agentevents/more", false),
        ("", false),
    ] {
        let topics = json!({"sourceEvents": "a/hub/b/+/sourceevents", "agentEvents": topic});
        let file = json!({"brokerHost": "h", "topics": topics});
        assert_eq!(read(file.to_string(), MqttConfig::load).is_ok(), is_valid, "{topic}");
    }
}

#[test]
fn an_agent_of_several_sources_answers_each_on_its_own_topic() {
    let text = format!("brokerHost: h\n{}", TOPICS.replace("/hub/", "/+/"));
    let topics = read(text, MqttConfig::load).unwrap().topics;
    let agent = PeerRole::Agent { cluster: "edge".into(), id: "a".into() };
    assert_eq!(topics.filters(&agent).unwrap(), ["sources/+/clusters/edge/sourceevents"]);
    let report =
        Event::new(DataType::Works.status(Action::Update), "a", "edge").with_text("originalsource", "two");
    assert_eq!(topics.destination(&agent, &report).unwrap(), "sources/two/clusters/edge/agentevents");
}

#[test]
fn data_wins_over_a_file() {
    let text = "url: h\ncaData: Y2E=\ncaFile: /missing\nclientCertData: Y2E=\nclientKeyFile: k\n\
                keepAliveConfig: {timeout: 3s, permitWithoutStream: true}";
    let GrpcConfig { certificates, keep_alive_config: pings, .. } = read(text, GrpcConfig::load).unwrap();
    assert_eq!(certificates.ca_base64().unwrap().as_deref(), Some("Y2E="));
    assert_eq!(
        (pings.timeout, pings.permit_without_stream, pings.enable),
        (Some(Duration::from_secs(3)), true, false)
    );
}

#[test]
fn a_misspelt_tls_setting_is_refused() {
    for key in ["cafile", "ca_file", "CA-File"] {
        let error = read(format!("url: localhost:1\n{key}: ca.pem\n"), GrpcConfig::load).err().unwrap();
        assert!(error.ends_with(&format!("there is no setting {key}; write caFile")), "{error}");
    }
}

#[test]
fn tls_uses_the_provider_of_the_process_which_its_flags_restrict() {
    #[allow(deprecated, reason = "ring is the one provider that this workspace builds")]
    let mut provider = rustls::crypto::ring::default_provider();
    provider.cipher_suites.retain(|suite| suite.tls13().is_some());
    provider.install_default().unwrap();
    let config = ClientTls::default().client_config("hub").unwrap().unwrap();
    assert!(config.crypto_provider().cipher_suites.iter().all(|suite| suite.tls13().is_some()));
}
