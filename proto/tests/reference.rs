//! Generates `docs/reference.md` from the protos and their comments, and checks that it is current.

use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet,
    ServiceDescriptorProto,
};

const PACKAGE: &str = "windrose.v1";
const REFERENCE_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/reference.md");
const HEAD: &str = "# API reference

The package `windrose.v1`. [The API](api.md) covers tokens, paging, watches and errors, and
[`examples/clients`](../examples/clients) has clients. `proto/update.sh` generates this page from the protos.
";

// A comment is found by the field numbers that lead to its subject in descriptor.proto.
const MESSAGES: i32 = 4;
const ENUMS: i32 = 5;
const SERVICES: i32 = 6;
/// A service's methods, a message's fields and an enum's values.
const MEMBERS: i32 = 2;
const NESTED_MESSAGES: i32 = 3;
const NESTED_ENUMS: i32 = 4;

#[test]
fn the_reference_is_current() {
    let mut files = FileDescriptorSet::decode(windrose_proto::DESCRIPTORS).unwrap().file;
    files.retain(|file| file.package() == PACKAGE);
    files.sort_by(|a, b| a.name.cmp(&b.name));
    let page = render_reference(&files);
    if std::env::var_os("WINDROSE_WRITE_REFERENCE").is_some() {
        std::fs::write(REFERENCE_FILE, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(REFERENCE_FILE).unwrap() == page,
        "docs/reference.md is stale; run proto/update.sh"
    );
}

fn render_reference(files: &[FileDescriptorProto]) -> String {
    let mut services = String::new();
    let mut types = String::new();
    for file in files {
        let at = |kind, index| SourcePath { file, path: vec![kind, index] };
        services.extend(
            file.service.iter().zip(0..).map(|(descriptor, index)| service(descriptor, &at(SERVICES, index))),
        );
        types += &format!("\n## Types of {}\n", file.name().rsplit('/').next().unwrap_or_default());
        types.extend(
            file.message_type
                .iter()
                .zip(0..)
                .map(|(descriptor, index)| message(descriptor, "", &at(MESSAGES, index))),
        );
        types.extend(
            file.enum_type
                .iter()
                .zip(0..)
                .map(|(descriptor, index)| enumeration(descriptor, "", &at(ENUMS, index))),
        );
    }
    format!("{HEAD}{services}{types}")
}

/// Where a definition is in a proto file, as `SourceCodeInfo` addresses it.
struct SourcePath<'a> {
    file: &'a FileDescriptorProto,
    path: Vec<i32>,
}

impl SourcePath<'_> {
    fn child(&self, kind: i32, index: i32) -> Self {
        Self { file: self.file, path: [&self.path[..], &[kind, index]].concat() }
    }

    /// The definition's leading comment, on one line and escaped for a Markdown table.
    fn comment(&self) -> String {
        let mut locations = self.file.source_code_info.iter().flat_map(|info| &info.location);
        let comment = locations
            .find(|location| location.path == self.path)
            .map_or("", |location| location.leading_comments());
        comment.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|").replace('<', "&lt;")
    }

    fn section(&self, title: &str, header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
        let rows: String = rows.map(|row| format!("| {} |\n", row.join(" | "))).collect();
        let table = format!("| {} |\n|{}\n{rows}", header.join(" | "), "---|".repeat(header.len()));
        let blocks =
            [format!("{title}\n"), self.comment() + "\n", if rows.is_empty() { rows } else { table }];
        blocks.iter().filter(|block| !block.trim().is_empty()).map(|block| format!("\n{block}")).collect()
    }
}

fn service(service: &ServiceDescriptorProto, source: &SourcePath<'_>) -> String {
    let rows = service.method.iter().zip(0..).map(|(method, index)| {
        let stream = if method.server_streaming() { "stream of " } else { "" };
        let response = format!("{stream}{}", link(method.output_type()));
        vec![
            format!("`{}`", method.name()),
            link(method.input_type()),
            response,
            source.child(MEMBERS, index).comment(),
        ]
    });
    source.section(&format!("## {}", service.name()), &["Call", "Request", "Answer", "Meaning"], rows)
}

fn message(descriptor: &DescriptorProto, prefix: &str, source: &SourcePath<'_>) -> String {
    let rows = descriptor.field.iter().zip(0..).map(|(field, index)| {
        vec![
            format!("`{}`", field.name()),
            describe_type(field, descriptor),
            source.child(MEMBERS, index).comment(),
        ]
    });
    let mut text =
        source.section(&format!("### {prefix}{}", descriptor.name()), &["Field", "Type", "Meaning"], rows);
    let prefix = format!("{prefix}{}.", descriptor.name());
    for (nested, index) in descriptor.nested_type.iter().zip(0..).filter(|(nested, _)| !is_map_entry(nested))
    {
        text += &message(nested, &prefix, &source.child(NESTED_MESSAGES, index));
    }
    for (nested, index) in descriptor.enum_type.iter().zip(0..) {
        text += &enumeration(nested, &prefix, &source.child(NESTED_ENUMS, index));
    }
    text
}

fn enumeration(descriptor: &EnumDescriptorProto, prefix: &str, source: &SourcePath<'_>) -> String {
    let values = descriptor.value.iter().zip(0..);
    let rows = values
        .map(|(value, index)| vec![format!("`{}`", value.name()), source.child(MEMBERS, index).comment()]);
    source.section(&format!("### {prefix}{}", descriptor.name()), &["Value", "Meaning"], rows)
}

/// Like `list of string`.
fn describe_type(field: &FieldDescriptorProto, owner: &DescriptorProto) -> String {
    let is_its_entry = |nested: &&DescriptorProto| {
        is_map_entry(nested) && field.type_name().ends_with(&format!(".{}", nested.name()))
    };
    if let Some([key, value]) = owner.nested_type.iter().find(is_its_entry).map(|entry| &entry.field[..]) {
        return format!("map of {} to {}", type_of(key), type_of(value));
    }
    match field.oneof_index.and_then(|index| owner.oneof_decl.get(usize::try_from(index).ok()?)) {
        _ if field.label() == Label::Repeated => format!("list of {}", type_of(field)),
        _ if field.proto3_optional() => format!("optional {}", type_of(field)),
        Some(choice) => format!("{}, one of `{}`", type_of(field), choice.name()),
        None => type_of(field),
    }
}

fn type_of(field: &FieldDescriptorProto) -> String {
    match field.r#type() {
        Type::Message | Type::Enum => link(field.type_name()),
        scalar => format!("{scalar:?}").to_lowercase(),
    }
}

fn link(full_name: &str) -> String {
    match full_name.strip_prefix(&format!(".{PACKAGE}.")) {
        Some(name) => format!("[{name}](#{})", name.to_lowercase().replace('.', "")),
        None => full_name.trim_start_matches('.').to_owned(),
    }
}

fn is_map_entry(message: &DescriptorProto) -> bool {
    message.options.as_ref().is_some_and(|options| options.map_entry())
}
