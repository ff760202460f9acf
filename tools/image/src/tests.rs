use std::collections::BTreeMap;
use std::fs;
use std::io::Read;

use ring::digest::{SHA256, digest};
use serde_json::Value;

use super::*;
use crate::program::parse_ldd;

fn image(program: impl Into<PathBuf>) -> ImageSpec {
    let reference = "shell:1".parse().unwrap();
    ImageSpec {
        reference,
        program: program.into(),
        command: "sh".into(),
        args: Vec::new(),
        ca_bundle: None,
        extras: Extras::default(),
    }
}

fn unpack(tar: &[u8]) -> BTreeMap<String, Vec<u8>> {
    let mut files = BTreeMap::new();
    for entry in tar::Archive::new(tar).entries().unwrap() {
        let mut entry = entry.unwrap();
        let mut content = Vec::new();
        entry.read_to_end(&mut content).unwrap();
        files.insert(entry.path().unwrap().display().to_string(), content);
    }
    files
}

#[test]
#[cfg(target_os = "linux")]
fn an_image_is_whole_repeatable_and_not_root() {
    let dir = tempfile::tempdir().unwrap();
    let [first, second, bundle] = ["first.tar", "second.tar", "bundle"].map(|name| dir.path().join(name));
    fs::write(&bundle, "authorities").unwrap();
    let image = ImageSpec { ca_bundle: Some(bundle), ..image("/bin/sh") };
    let reported = image.write(&first).unwrap();
    image.write(&second).unwrap();
    assert!(fs::read(&first).unwrap() == fs::read(&second).unwrap());

    let files = unpack(&fs::read(first).unwrap());
    let blob = |descriptor: &Value| {
        let sha256 = descriptor["digest"].as_str().unwrap().strip_prefix("sha256:").unwrap();
        let content = &files[&format!("blobs/sha256/{sha256}")];
        assert_eq!(hex::encode(digest(&SHA256, content)), sha256);
        assert_eq!(descriptor["size"], content.len());
        content
    };
    let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();
    let named = &parse(&files["index.json"])["manifests"][0];
    assert_eq!(named["digest"], reported);
    assert_eq!(named["annotations"]["io.containerd.image.name"], "docker.io/library/shell:1");
    let manifest = parse(blob(named));
    let config = &parse(blob(&manifest["config"]))["config"];
    assert_eq!(config["User"], "65532:65532");
    assert_eq!(config["Entrypoint"], json!(["/usr/local/bin/sh"]));

    let [base, top] = [0, 1].map(|index| unpack(blob(&manifest["layers"][index])));
    assert!(base.keys().any(|path| path.contains("/ld-")), "{:?}", base.keys());
    assert_eq!(base["etc/ssl/certs/ca-certificates.crt"], b"authorities");
    assert!(top["usr/local/bin/sh"] == fs::read("/bin/sh").unwrap());
}

#[test]
fn what_is_no_program_is_refused_and_the_old_image_stays() {
    let dir = tempfile::tempdir().unwrap();
    let [script, missing, output] = ["script", "missing", "image.tar"].map(|name| dir.path().join(name));
    fs::write(&script, "#!/bin/sh\n").unwrap();
    fs::write(&output, "old").unwrap();
    for (program, expected) in [(script, "script is not a Linux executable"), (missing, "cannot read")] {
        let error = image(program).write(&output).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
    assert_eq!(fs::read(output).unwrap(), b"old");
    assert!(image("/bin/sh").write(dir.path()).unwrap_err().to_string().ends_with("is not a file"));
}

#[test]
fn libraries_go_where_the_program_looks_for_them() {
    let listing = "\tlinux-vdso.so.1 (0x7f)\n\tlibc.so.6 => /my libs/libc.so.6 (0x7e)\n\
                   \t/lib64/ld.so.2 => /usr/lib64/ld.so.2 (0x7d)\n";
    assert_eq!(
        parse_ldd(listing).unwrap(),
        ["/lib64/ld.so.2", "/my libs/libc.so.6"].map(PathBuf::from).into()
    );
    assert_eq!(parse_ldd("\tlibz.so.1 => not found\n").unwrap_err().to_string(), "libz.so.1 is missing");
}

#[test]
fn names_are_completed_or_refused() {
    for (text, complete) in [
        ("windrose", "docker.io/library/windrose:latest"),
        ("team/windrose:v1.2", "docker.io/team/windrose:v1.2"),
        ("localhost/windrose:1", "localhost/windrose:1"),
        ("registry.example:5000/a/b", "registry.example:5000/a/b:latest"),
    ] {
        assert_eq!(text.parse::<Reference>().unwrap().to_string(), complete);
    }
    for text in ["", "Windrose:1", "windrose:", "windrose:-1", "a//b", "a b.c/d", "windrose@sha256:00"] {
        assert!(text.parse::<Reference>().is_err(), "{text}");
    }
}
