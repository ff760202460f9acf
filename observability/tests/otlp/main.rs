//! A process that is set up by `OTEL_*` variables exports to OpenTelemetry's Python packages.

#![cfg(test)]

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};
use windrose_telemetry::{Telemetry, TraceParent};

use self::receiver::Receiver;

mod receiver;

const DEADLINE: Duration = Duration::from_secs(60);
const HTTP: &str = "PROTOCOL=http/protobuf";
const CA: &str = "CERTIFICATE=ca.crt";
const IDENTITY: &str = "CLIENT_CERTIFICATE=client.crt CLIENT_KEY=client.key";

/// Makes a span for each line of input. Telemetry is installed once in a process, so each case runs this anew.
#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
#[ignore = "the other tests run it"]
async fn exporting_process() {
    let telemetry = Telemetry::install("test").unwrap();
    let parent = TraceParent::parse("00-11111111111111111111111111111111-2222222222222222-01").unwrap();
    for _ in std::io::stdin().lines() {
        drop(parent.adopt(tracing::info_span!(target: "windrose", "deploy", clusters = 3)));
    }
    telemetry.shutdown().await;
}

/// `variables` lack their prefix, and `@name` stands for the address of one of the receiver's listeners.
fn command(receiver: &Receiver, variables: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["exporting_process", "--ignored", "--nocapture"]).current_dir(&receiver.folder);
    command.env_clear().env("RUST_LOG", "trace").env("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1");
    // The system's CAs are these, none of which has signed the receiver's certificate.
    command.env("SSL_CERT_FILE", "client.crt");
    command.env("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20s3cret");
    for variable in variables.split(' ') {
        let (name, value) = variable.split_once('=').unwrap();
        let value = match value.split_once('@') {
            Some((scheme, listener)) => format!("{scheme}127.0.0.1:{}", receiver.ports[listener]),
            None => value.to_owned(),
        };
        command.env(format!("OTEL_EXPORTER_OTLP_{name}"), value);
    }
    command
}

/// A running [`exporting_process`].
struct Exporter {
    process: Child,
    log: mpsc::Receiver<String>,
}

impl Exporter {
    /// Starts the process, and has it make one span.
    fn start(command: &mut Command) -> Self {
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.take().unwrap()).lines();
        let (sender, log) = mpsc::channel();
        thread::spawn(move || lines.try_for_each(|line| sender.send(line.unwrap())));
        let mut exporter = Self { process, log };
        exporter.make_span();
        exporter
    }

    fn make_span(&mut self) {
        writeln!(self.process.stdin.as_mut().unwrap()).unwrap();
    }

    /// Checks on the way that no line, of any level, shows the header.
    fn next_warning(&self) -> Option<String> {
        std::iter::from_fn(|| self.log.recv_timeout(DEADLINE).ok())
            .inspect(|line| assert!(!line.contains("s3cret"), "{line}"))
            .find(|line| {
                line.contains("WARN") && line.contains("windrose_telemetry") && !line.contains("last spans")
            })
    }

    /// The process must end well, with no further warning.
    fn stop(mut self) {
        drop(self.process.stdin.take());
        assert_eq!(self.next_warning(), None);
        assert!(self.process.wait().unwrap().success());
    }
}

#[test]
fn spans_arrive_over_each_protocol_with_and_without_tls() {
    let receiver = Receiver::start();
    let cases = [
        ("ENDPOINT=http://@grpc".to_owned(), "grpc"),
        ("ENDPOINT=@grpc INSECURE=true COMPRESSION=gzip TRACES_HEADERS=".to_owned(), "grpc"),
        (format!("ENDPOINT=@grpc-tls {CA}"), "grpc"),
        (format!("ENDPOINT=https://@grpc-mtls {CA} {IDENTITY}"), "grpc"),
        (format!("ENDPOINT=http://@http {HTTP} COMPRESSION=gzip TRACES_HEADERS="), "/v1/traces gzip"),
        (format!("TRACES_ENDPOINT=https://@http-tls TRACES_{HTTP} TRACES_{CA} CERTIFICATE=absent"), "/"),
        (format!("ENDPOINT=https://@http-mtls {HTTP} {CA} {IDENTITY}"), "/v1/traces"),
    ];
    let mut system_cas = command(&receiver, "ENDPOINT=https://@grpc-tls");
    system_cas.env("SSL_CERT_FILE", "ca.crt");
    let cases = cases.map(|(variables, via)| (command(&receiver, &variables), via));
    for (mut command, via) in cases.into_iter().chain([(system_cas, "grpc")]) {
        let exporter = Exporter::start(&mut command);
        let export = receiver.next_export();
        exporter.stop();
        let export = export.unwrap();
        assert_eq!(export["via"], via, "{command:?}");
        let batch = &export["resourceSpans"][0];
        let service = json!({"key": "service.name", "value": {"stringValue": "windrose-test"}});
        assert!(batch["resource"]["attributes"].as_array().unwrap().contains(&service), "{export}");
        let span = &batch["scopeSpans"][0]["spans"][0];
        assert_eq!(span["name"], "deploy");
        // The ids of the parent, in base64.
        assert_eq!(span["traceId"], "EREREREREREREREREREREQ==");
        assert_eq!(span["parentSpanId"], "IiIiIiIiIiI=");
        assert_eq!(span["attributes"], json!([{"key": "clusters", "value": {"intValue": "3"}}]));
    }
    assert_eq!(receiver.stop(), Vec::<Value>::new());
}

#[test]
fn a_mistake_is_logged_once_with_its_cause_and_the_process_goes_on() {
    let mut receiver = Receiver::start();
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    receiver.ports.insert("silent".to_owned(), silent.local_addr().unwrap().port());
    let wrong_token = "HEADERS=authorization=not-s3cret";
    let cases = [
        ("ENDPOINT=ftp://@grpc".to_owned(), "OTEL_EXPORTER_OTLP_ENDPOINT must be"),
        ("ENDPOINT=@grpc-tls".to_owned(), "UnknownIssuer"),
        (format!("ENDPOINT=https://@http-tls {HTTP}"), "UnknownIssuer"),
        ("ENDPOINT=@grpc-tls CERTIFICATE=client.key".to_owned(), "client.key holds no certificate"),
        (format!("ENDPOINT=@grpc-mtls {CA} CLIENT_KEY=client.key"), "set both"),
        (format!("ENDPOINT=http://@grpc {wrong_token}"), "Unauthenticated"),
        (format!("ENDPOINT=http://@http {HTTP} {wrong_token}"), "401"),
        (format!("ENDPOINT=@silent {CA} TIMEOUT=100"), "no answer within 100ms"),
        (format!("ENDPOINT=http://@silent {HTTP} TIMEOUT=100"), "no answer within 100ms"),
    ];
    let exporters =
        cases.map(|(variables, cause)| (Exporter::start(&mut command(&receiver, &variables)), cause));
    for (mut exporter, cause) in exporters {
        let warning = exporter.next_warning().unwrap();
        assert!(warning.contains(cause), "{cause}: {warning}");
        exporter.make_span();
        exporter.stop();
    }
    assert_eq!(receiver.stop(), Vec::<Value>::new());
}

#[test]
fn a_certificate_that_appears_later_is_used() {
    let receiver = Receiver::start();
    let folder = receiver.folder.path();
    let mut exporter = Exporter::start(&mut command(&receiver, "ENDPOINT=@grpc-tls CERTIFICATE=late"));
    assert!(exporter.next_warning().unwrap().contains("cannot read late"));
    fs::copy(folder.join("ca.crt"), folder.join("late")).unwrap();
    exporter.make_span();
    assert!(receiver.next_export().is_some());
    exporter.stop();
    receiver.stop();
}
