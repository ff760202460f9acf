//! Reads the `OTEL_EXPORTER_OTLP_*` variables.

use std::path::PathBuf;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use percent_encoding::percent_decode_str;

const ENDPOINT_FORMS: &str = "http://HOST:PORT, https://HOST:PORT or HOST:PORT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);
/// What a timeout of 0, which means no limit, stands for.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Protocol {
    Grpc,
    HttpProtobuf,
}

/// Where and how spans are sent.
#[derive(Debug)]
pub(crate) struct Settings {
    pub(super) protocol: Protocol,
    /// Has a scheme, and no password or query, so it may be logged.
    pub(super) url: String,
    /// The endpoint's query. It is kept as a sensitive value, since it may hold a key.
    pub(super) query: Option<HeaderValue>,
    /// Marked as sensitive, so that `Debug` hides the values.
    pub(super) headers: HeaderMap,
    pub(super) timeout: Duration,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) client_certificate_file: Option<PathBuf>,
    pub(super) client_key_file: Option<PathBuf>,
}

/// The parts of an endpoint.
#[derive(Default)]
struct Endpoint {
    url: String,
    query: Option<HeaderValue>,
    /// The user and the password, as the value of a header.
    authorization: Option<HeaderValue>,
}

/// Checks a value for `OTEL_EXPORTER_OTLP_ENDPOINT`.
pub fn check_otlp_endpoint(text: &str) -> Result<(), String> {
    endpoint_of(text.trim(), Protocol::Grpc, false)
        .map(drop)
        .ok_or_else(|| format!("it must be {ENDPOINT_FORMS}"))
}

impl Settings {
    /// The settings, if there is a usable endpoint, and a warning for each value that was ignored.
    ///
    /// `lookup` gives a variable's value, unless it is empty. No warning quotes a value.
    pub(crate) fn read(lookup: &dyn Fn(&str) -> Option<String>) -> (Option<Self>, Vec<String>) {
        let mut reader = Reader { lookup, warnings: Vec::new() };
        (reader.settings(), reader.warnings)
    }
}

/// Parses the environment variables, and collects a warning for each value that it ignores.
struct Reader<'a> {
    lookup: &'a dyn Fn(&str) -> Option<String>,
    warnings: Vec<String>,
}

impl Reader<'_> {
    fn settings(&mut self) -> Option<Settings> {
        let (variable, endpoint) = self.values("ENDPOINT").into_iter().next()?;
        // OpenTelemetry recommends HTTP as the default, but allows gRPC for backward compatibility.
        let protocols = [("grpc", Protocol::Grpc), ("http/protobuf", Protocol::HttpProtobuf)];
        let protocol = self.choice("PROTOCOL", &protocols).unwrap_or(Protocol::Grpc);
        let is_insecure = self.choice("INSECURE", &[("true", true), ("false", false)]).unwrap_or(false);
        // The library reads this one itself, and would ignore a bad value in silence.
        self.choice("COMPRESSION", &[("gzip", ()), ("none", ())]);
        let timeout =
            self.parse("TIMEOUT", "a number of milliseconds", |value| match value.parse().ok()? {
                0 => Some(LONGEST_TIMEOUT),
                millis => Some(Duration::from_millis(millis).min(LONGEST_TIMEOUT)),
            });

        let Some(Endpoint { mut url, query, authorization }) = endpoint_of(&endpoint, protocol, is_insecure)
        else {
            self.warnings.push(format!("no spans are exported: {variable} must be {ENDPOINT_FORMS}"));
            return None;
        };
        if protocol == Protocol::HttpProtobuf && !variable.contains("_TRACES_") {
            url = format!("{}/v1/traces", url.trim_end_matches('/'));
        }
        if protocol == Protocol::Grpc && query.is_some() {
            self.warnings.push(format!("the query of {variable} is ignored: gRPC has none"));
        }
        let mut headers = self.headers();
        if let Some(authorization) = authorization {
            headers.entry(AUTHORIZATION).or_insert(authorization);
        }
        Some(Settings {
            protocol,
            url,
            query,
            headers,
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            ca_file: self.path("CERTIFICATE"),
            client_certificate_file: self.path("CLIENT_CERTIFICATE"),
            client_key_file: self.path("CLIENT_KEY"),
        })
    }

    /// The names and values of the variables that set `option`. The one for traces comes first.
    fn values(&self, option: &str) -> Vec<(String, String)> {
        let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{option}"));
        let with_value = |name: String| (self.lookup)(&name).map(|value| (name, value.trim().to_owned()));
        names.into_iter().filter_map(with_value).collect()
    }

    /// The first valid value of `option`.
    fn parse<T>(&mut self, option: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
        self.values(option).into_iter().find_map(|(name, value)| {
            let parsed = parse(&value);
            if parsed.is_none() {
                self.warnings.push(format!("{name} is ignored: it must be {expected}"));
            }
            parsed
        })
    }

    fn choice<T: Copy>(&mut self, option: &str, choices: &[(&str, T)]) -> Option<T> {
        let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
        self.parse(option, &names.join(" or "), |value| {
            choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value)).map(|(_, choice)| *choice)
        })
    }

    fn path(&self, option: &str) -> Option<PathBuf> {
        self.values(option).into_iter().next().map(|(_, path)| path.into())
    }

    fn headers(&mut self) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let Some((variable, list)) = self.values("HEADERS").into_iter().next() else { return headers };
        for (position, entry) in (1..).zip(list.split(',')).filter(|(_, entry)| !entry.trim().is_empty()) {
            if let Some((name, value)) = header(entry) {
                headers.insert(name, value);
            } else {
                self.warnings
                    .push(format!("entry {position} of {variable} is ignored: it must be NAME=VALUE"));
            }
        }
        headers
    }
}

/// With no scheme, TLS is the default.
fn endpoint_of(endpoint: &str, protocol: Protocol, is_insecure: bool) -> Option<Endpoint> {
    if protocol == Protocol::Grpc && endpoint.starts_with("unix://") {
        return Some(Endpoint { url: endpoint.to_owned(), ..Endpoint::default() });
    }
    let default_scheme = if is_insecure { "http" } else { "https" };
    let (scheme, rest) = endpoint.split_once("://").unwrap_or((default_scheme, endpoint));
    let scheme = ["http", "https"].into_iter().find(|known| known.eq_ignore_ascii_case(scheme))?;
    let uri: Uri = format!("{scheme}://{rest}").parse().ok()?;
    let authority = uri.authority()?.as_str();
    let (user_info, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let host = uri.host().filter(|host| !host.is_empty())?;
    // `Uri` takes a port that is not a number for no port.
    (address == host || uri.port().is_some()).then(|| Endpoint {
        url: format!("{scheme}://{address}{}", uri.path()),
        query: uri.query().and_then(|query| sensitive(query.as_bytes())),
        authorization: basic_authorization(user_info),
    })
}

fn basic_authorization(user_info: &str) -> Option<HeaderValue> {
    if user_info.is_empty() {
        return None;
    }
    let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
    let decoded: Vec<u8> = percent_decode_str(&format!("{user}:{password}")).collect();
    sensitive(format!("Basic {}", BASE64_STANDARD.encode(decoded)).as_bytes())
}

fn sensitive(bytes: &[u8]) -> Option<HeaderValue> {
    let mut value = HeaderValue::from_bytes(bytes).ok()?;
    value.set_sensitive(true);
    Some(value)
}

fn header(entry: &str) -> Option<(HeaderName, HeaderValue)> {
    let (name, value) = entry.split_once('=')?;
    let decoded: Vec<u8> = percent_decode_str(value.trim()).collect();
    Some((name.trim().parse().ok()?, sensitive(&decoded)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads variables that are given without their prefix, as in `ENDPOINT=a:1 INSECURE=true`.
    fn read(variables: &str) -> (Option<Settings>, Vec<String>) {
        Settings::read(&|name| {
            let prefix = format!("{}=", name.strip_prefix("OTEL_EXPORTER_OTLP_")?);
            variables.split(' ').find_map(|variable| variable.strip_prefix(&prefix)).map(String::from)
        })
    }

    #[test]
    fn an_endpoint_becomes_the_url_that_the_specification_gives() {
        for (variables, expected) in [
            ("ENDPOINT=http://otel:4317", "http://otel:4317/"),
            ("ENDPOINT=HTTPS://otel INSECURE=true", "https://otel/"),
            ("ENDPOINT=otel:4317", "https://otel:4317/"),
            ("ENDPOINT=[::1]:4317 INSECURE=TRUE", "http://[::1]:4317/"),
            ("ENDPOINT=otel:4317 INSECURE=true TRACES_INSECURE=false", "https://otel:4317/"),
            ("ENDPOINT=https://user:secret@otel:4317", "https://otel:4317/"),
            ("ENDPOINT=unix:///run/otel.sock", "unix:///run/otel.sock"),
            ("ENDPOINT=http://otel:4318 PROTOCOL=http/protobuf", "http://otel:4318/v1/traces"),
            (
                "ENDPOINT=http://otel/a/ PROTOCOL=grpc TRACES_PROTOCOL=http/protobuf",
                "http://otel/a/v1/traces",
            ),
            ("ENDPOINT=http://a TRACES_ENDPOINT=http://b PROTOCOL=http/protobuf", "http://b/"),
            ("TRACES_ENDPOINT=https://b/spans/ PROTOCOL=http/protobuf", "https://b/spans/"),
        ] {
            let (settings, warnings) = read(variables);
            assert_eq!((settings.unwrap().url.as_str(), warnings), (expected, Vec::new()), "{variables}");
        }
    }

    #[test]
    fn nothing_is_exported_without_a_usable_endpoint() {
        assert!(matches!(read("PROTOCOL=grpc"), (None, warnings) if warnings.is_empty()));
        for endpoint in
            ["ftp://otel", "http://", ":4317", "otel:port", "otel:99999", "http://u:secret@<otel>"]
        {
            let (settings, warnings) = read(&format!("ENDPOINT={endpoint}"));
            assert!(settings.is_none(), "{endpoint}");
            assert!(warnings[0].contains("OTLP_ENDPOINT must be") && !warnings[0].contains("secret"));
        }
    }

    #[test]
    fn a_bad_value_is_ignored_with_a_warning() {
        let (settings, warnings) =
            read("ENDPOINT=a:1 PROTOCOL=http/json INSECURE=1 COMPRESSION=zstd TRACES_TIMEOUT=5s TIMEOUT=250");
        let settings = settings.unwrap();
        assert_eq!(settings.protocol, Protocol::Grpc);
        assert_eq!(settings.url, "https://a:1/");
        assert_eq!(settings.timeout, Duration::from_millis(250));
        assert_eq!(warnings.len(), 4);
        assert_eq!(warnings[0], "OTEL_EXPORTER_OTLP_PROTOCOL is ignored: it must be grpc or http/protobuf");
    }

    #[test]
    fn headers_are_decoded_and_never_shown() {
        let read = read("ENDPOINT=a:1 HEADERS=a=b TRACES_HEADERS=Authorization=Basic%20secret==,secret,");
        assert!(!format!("{read:?}").contains("secret"));
        let headers = read.0.unwrap().headers;
        assert_eq!(headers.len(), 1);
        assert_eq!(headers["authorization"], "Basic secret==");
        assert_eq!(
            read.1,
            ["entry 2 of OTEL_EXPORTER_OTLP_TRACES_HEADERS is ignored: it must be NAME=VALUE"]
        );
    }

    #[test]
    fn an_endpoints_query_and_password_are_kept_and_never_shown() {
        let endpoint = "TRACES_ENDPOINT=https://me:secr%65t@otel/spans?key=secret";
        let (settings, warnings) = read(&format!("{endpoint} PROTOCOL=http/protobuf"));
        let settings = settings.unwrap();
        assert!(warnings.is_empty() && !format!("{settings:?}").contains("secr"));
        assert_eq!(settings.query.unwrap(), "key=secret");
        assert_eq!(settings.headers["authorization"], "Basic bWU6c2VjcmV0");

        let (settings, warnings) = read(&format!("{endpoint} HEADERS=authorization=own"));
        assert_eq!(settings.unwrap().headers["authorization"], "own");
        assert!(warnings[0].contains("gRPC has none"));
    }
}
