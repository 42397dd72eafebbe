//! Writes `docs/api.md` from the protos, or checks that it is current.

use std::{collections::HashMap, fmt::Write, fs::read_to_string};

use itertools::Itertools;
use prost::Message;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FileDescriptorSet,
    field_descriptor_proto::{Label, Type},
};

use crate::support::*;

/// One file's comments, by their paths in its descriptor.
struct Reference<'a> {
    page: &'a mut String,
    comments: HashMap<Vec<i32>, String>,
}

impl Reference<'_> {
    fn comment(&self, path: &[i32], more: &[i32]) -> String {
        self.comments
            .get(&[path, more].concat())
            .cloned()
            .unwrap_or_default()
    }

    fn section(&mut self, name: &str, path: &[i32], columns: &str, rows: Vec<String>) {
        let comment = self.comment(path, &[]);
        let rule = "|---".repeat(columns.matches('|').count() + 1);
        let table = if rows.is_empty() {
            String::new()
        } else {
            format!("| {columns} |\n{rule}|\n{}", rows.join("\n"))
        };
        let parts = [format!("### {name}"), comment, table];
        writeln!(
            self.page,
            "\n{}",
            parts.iter().filter(|part| !part.is_empty()).join("\n\n")
        )
        .unwrap();
    }

    fn message(&mut self, outer: &str, message: &DescriptorProto, path: &[i32]) {
        let name = format!("{outer}{}", message.name());
        let rows = (0..).zip(&message.field).map(|(at, field)| {
            let kind = match field.r#type() {
                Type::Message | Type::Enum => link(field.type_name()),
                plain => plain.as_str_name()["TYPE_".len()..].to_lowercase(),
            };
            let label = match field.oneof_index {
                _ if field.proto3_optional() => "optional ".into(),
                Some(index) => format!("one of `{}`: ", message.oneof_decl[index as usize].name()),
                None if field.label() == Label::Repeated => "repeated ".into(),
                None => String::new(),
            };
            let of_choice = field
                .oneof_index
                .map(|index| self.comment(path, &[8, index]))
                .filter(|_| {
                    at == 0 || message.field[at as usize - 1].oneof_index != field.oneof_index
                });
            let comment = format!(
                "{} {}",
                of_choice.unwrap_or_default(),
                self.comment(path, &[2, at])
            );
            format!(
                "| `{}` | {label}{kind} | {} |",
                field.name(),
                comment.trim()
            )
        });
        self.section(&name, path, "Field | Type | Meaning", rows.collect());
        for (at, inner) in (0..).zip(&message.nested_type) {
            self.message(&format!("{name}."), inner, &[path, &[3, at]].concat());
        }
        for (at, inner) in (0..).zip(&message.enum_type) {
            self.enumeration(&format!("{name}."), inner, &[path, &[4, at]].concat());
        }
    }

    fn enumeration(&mut self, outer: &str, values: &EnumDescriptorProto, path: &[i32]) {
        let rows = (0..).zip(&values.value).map(|(at, value)| {
            format!("| `{}` | {} |", value.name(), self.comment(path, &[2, at]))
        });
        self.section(
            &format!("{outer}{}", values.name()),
            path,
            "Value | Meaning",
            rows.collect(),
        );
    }
}

fn link(name: &str) -> String {
    match name.strip_prefix(".topicwire.v1.") {
        Some(ours) => format!("[{ours}](#{})", ours.replace('.', "").to_lowercase()),
        None => name[1..].to_owned(),
    }
}

#[test]
fn the_api_reference_is_what_the_protos_say() {
    let mut page = "# API reference\n\nThe package `topicwire.v1`. `make reference` writes this page from [proto/](../proto).\n".to_owned();
    let files = FileDescriptorSet::decode(
        &include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"))[..],
    )
    .unwrap()
    .file;
    for file in files
        .into_iter()
        .filter(|file| file.package() == "topicwire.v1")
    {
        writeln!(page, "\n## {}", file.name().rsplit('/').next().unwrap()).unwrap();
        let comments = file.source_code_info.iter().flat_map(|info| &info.location);
        let comments = comments.map(|location| {
            (
                location.path.clone(),
                location.leading_comments().split_whitespace().join(" "),
            )
        });
        let mut reference = Reference {
            page: &mut page,
            comments: comments.filter(|comment| !comment.1.is_empty()).collect(),
        };
        for (at, service) in (0..).zip(&file.service) {
            let side = |is_stream, name| {
                format!(
                    "{}{}",
                    if is_stream { "a stream of " } else { "" },
                    link(name)
                )
            };
            let rows = (0..).zip(&service.method).map(|(index, method)| {
                let takes = side(method.client_streaming(), method.input_type());
                let gives = side(method.server_streaming(), method.output_type());
                format!(
                    "| {} | {takes} | {gives} | {} |",
                    method.name(),
                    reference.comment(&[6, at, 2, index], &[])
                )
            });
            reference.section(
                service.name(),
                &[6, at],
                "Method | Takes | Gives | Meaning",
                rows.collect(),
            );
        }
        (0..)
            .zip(&file.message_type)
            .for_each(|(at, message)| reference.message("", message, &[4, at]));
        (0..)
            .zip(&file.enum_type)
            .for_each(|(at, values)| reference.enumeration("", values, &[5, at]));
    }
    let path = repository().join("docs/api.md");
    if std::env::var_os("WRITE_REFERENCE").is_some() {
        std::fs::write(&path, &page).unwrap();
    }
    assert!(read_to_string(path).unwrap() == page, "run make reference");
}
