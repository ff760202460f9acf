//! The files in `fixtures/`, whose README describes them.

use std::fs;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::{SignedDuration, Timestamp};
use serde_json::Value;
use sha2::{Digest, Sha256};
use windrose_api::work::WorkDriver;
use windrose_sandbox::Sandbox;

use super::scenario::filler;
use super::text;

/// The day of the recording. It is restored as yesterday, so that no result depends on this machine's clock.
const DATE: &str = "${DATE}";

pub(super) fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../integration-tests/release/fixtures/0.1.0").join(name)
}

/// The file with the objects of one control plane.
pub(super) fn objects_path(driver: WorkDriver, plane: &str) -> PathBuf {
    path(&format!("{}/{plane}.jsonl", driver.name()))
}

/// What is particular to one sandbox, or bulky, and stands in a fixture as `${NAME}`.
pub(super) struct Placeholders(Vec<(&'static str, String)>);

impl Placeholders {
    pub(super) fn of(sandbox: &Sandbox) -> Self {
        let hub = sandbox.hub();
        let kubeconfig: Value = serde_json::from_slice(&fs::read(hub.kubeconfig()).unwrap()).unwrap();
        let hub_url = format!("https://{}", hub.address());
        let broker = sandbox.brokers().map(|brokers| brokers.load_balancer().address().to_string());
        let mut values = vec![
            ("FILLER", filler()),
            ("HUB_HASH", format!("{:x}", Sha256::digest(broker.as_ref().unwrap_or(&hub_url)))),
            ("HUB_URL", hub_url),
            ("HUB_CA", text(&kubeconfig, "/clusters/0/cluster/certificate-authority-data").to_owned()),
            ("HUB_KUBECONFIG", hub.kubeconfig().display().to_string()),
            ("GATEWAY", sandbox.gateway_address().to_string()),
            ("GATEWAY_CA", fs::read_to_string(sandbox.ca_file()).unwrap()),
            ("TOKEN", sandbox.token().to_owned()),
            ("SCRATCH", sandbox.process_group().scratch().display().to_string()),
        ];
        values.extend(broker.map(|address| ("BROKER", address)));
        let broker_ca = sandbox.brokers().map(|brokers| fs::read(brokers.ca_file()).unwrap());
        values.extend(broker_ca.map(|pem| ("BROKER_CA", BASE64_STANDARD.encode(pem))));
        Self(values)
    }

    /// Replaces values with their placeholders. A Secret's data is decoded into `stringData`, so that it can hold placeholders.
    pub(super) fn insert(&self, mut object: Value) -> Value {
        recode_secret(&mut object, "data", "stringData", |encoded| {
            String::from_utf8(BASE64_STANDARD.decode(encoded).unwrap()).unwrap()
        });
        replace(&mut object, &date(Timestamp::now()), DATE);
        for (name, value) in &self.0 {
            replace(&mut object, value, &format!("${{{name}}}"));
        }
        object
    }

    /// The reverse of [`Self::insert`].
    pub(super) fn expand(&self, mut object: Value) -> Value {
        replace(&mut object, DATE, &date(Timestamp::now() - SignedDuration::from_hours(24)));
        for (name, value) in &self.0 {
            replace(&mut object, &format!("${{{name}}}"), value);
        }
        recode_secret(&mut object, "stringData", "data", |plain| BASE64_STANDARD.encode(plain));
        object
    }
}

fn date(time: Timestamp) -> String {
    time.strftime("%F").to_string()
}

fn replace(value: &mut Value, from: &str, to: &str) {
    match value {
        Value::String(text) => *text = text.replace(from, to),
        Value::Array(items) => items.iter_mut().for_each(|item| replace(item, from, to)),
        Value::Object(fields) => fields.values_mut().for_each(|field| replace(field, from, to)),
        _ => {}
    }
}

fn recode_secret(object: &mut Value, from: &str, to: &str, recode: impl Fn(&str) -> String) {
    if object["kind"] == "Secret"
        && let Some(Value::Object(entries)) = object.as_object_mut().unwrap().remove(from)
    {
        object[to] = entries.into_iter().map(|(key, value)| (key, recode(value.as_str().unwrap()))).collect();
    }
}
