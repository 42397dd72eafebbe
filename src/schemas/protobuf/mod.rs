//! Protobuf as JSON and back, for the message that a payload's indexes or its writer name.

mod decode;
mod encode;
mod layout;
mod parse;
#[cfg(test)]
mod tests;

use std::collections::HashSet;

use itertools::Itertools;
use layout::{Layout, Layouts};
use prost_reflect::{FileDescriptor, MessageDescriptor};

use super::{
    input::{Json, Misfit},
    json::{Cause, JsonWriter},
};
use crate::model::varint;

const TYPE_MEMBER: &str = "@type";
/// With [`TYPE_MEMBER`], it stands for a message that has no JSON, and has its payload in base64.
const BYTES_MEMBER: &str = "@bytes";
const TYPE_URL_PREFIX: &str = "type.googleapis.com/";

pub struct Protobuf {
    file: FileDescriptor,
    /// The full names of the nested types that indexes do not count.
    generated: HashSet<String>,
    layouts: Layouts,
    /// The places in `layouts` of the messages that a record can be.
    declared: Vec<usize>,
}

impl Protobuf {
    pub fn parse(text: String, references: Vec<(String, String)>) -> Result<Self, Cause> {
        let parse::Compiled { file, generated } = parse::compile(text, references)?;
        let layouts = Layouts::of(file.parent_pool());
        let is_declared =
            |it: &Layout| it.descriptor.parent_file() == file && !it.descriptor.is_map_entry();
        Ok(Self {
            declared: layouts.iter().positions(is_declared).collect(),
            generated,
            layouts,
            file,
        })
    }

    pub fn defines(&self, name: &str) -> bool {
        (self.layouts.find(name)).is_some_and(|it| it.descriptor.parent_file() == self.file)
    }

    /// Takes the path of indexes that names a message of the file.
    pub fn message(&self, indexes: &mut &[u8]) -> Result<&Layout, Cause> {
        let mut next = || usize::try_from(varint::take(indexes)?).ok();
        let mut find = || {
            let count = next()?;
            let first = if count == 0 { 0 } else { next()? };
            (1..count).try_fold(self.file.messages().nth(first)?, |outer, _| {
                self.nested(&outer, next()?)
            })
        };
        let layout = find().and_then(|message| self.layouts.find(message.full_name()));
        Ok(layout.ok_or("its message indexes name no message of the schema")?)
    }

    /// Confluent's Java counts the messages that the registered schema declares: in a text not the
    /// types of its map fields, and in a descriptor those too.
    fn counted(&self, outer: &MessageDescriptor) -> impl Iterator<Item = MessageDescriptor> {
        let all = outer.child_messages().collect_vec().into_iter();
        all.filter(|inner| !self.generated.contains(inner.full_name()))
    }

    /// An index that names nothing, or the type of a map field, shows that its writer counts the other way.
    fn nested(&self, outer: &MessageDescriptor, index: usize) -> Option<MessageDescriptor> {
        let declared = outer
            .child_messages()
            .filter(|it| !it.is_map_entry())
            .nth(index);
        let readings = [
            self.counted(outer).nth(index),
            outer.child_messages().nth(index),
            declared,
        ];
        readings.into_iter().flatten().find(|it| !it.is_map_entry())
    }

    fn write_indexes(&self, message: &MessageDescriptor, output: &mut Vec<u8>) {
        let place = |inner: &MessageDescriptor| match inner.parent_message() {
            Some(outer) => self.counted(&outer).position(|it| it == *inner),
            None => self.file.messages().position(|it| it == *inner),
        };
        let outward =
            std::iter::successors(Some(message.clone()), MessageDescriptor::parent_message);
        let mut path = Vec::from_iter(outward.filter_map(|it| place(&it)));
        if path == [0] {
            path.clear();
        }
        varint::put(output, path.len() as i64);
        path.iter()
            .rev()
            .for_each(|&index| varint::put(output, index as i64));
    }

    pub fn decode(
        &self,
        message: &Layout,
        payload: &[u8],
        json: &mut JsonWriter,
    ) -> Result<(), Cause> {
        decode::decode(&self.layouts, message, payload, json)
    }

    /// Appends the payload to `output`, and the indexes of its message to `indexes`.
    pub fn encode(
        &self,
        json: Json,
        type_name: Option<&str>,
        indexes: &mut Vec<u8>,
        output: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let layout = match (type_name, &self.declared[..]) {
            (Some(name), _) => self.named(name)?,
            (None, &[only]) => self.layouts.at(only),
            (None, _) => self.only_fitting(json)?,
        };
        self.write_indexes(&layout.descriptor, indexes);
        encode::encode(&self.layouts, layout, json, output)
    }

    fn named(&self, name: &str) -> Result<&Layout, Misfit> {
        let layout = self
            .layouts
            .find(name)
            .filter(|it| self.defines(name) && !it.descriptor.is_map_entry());
        let names = || {
            self.file
                .messages()
                .take(20)
                .map(|it| it.full_name().to_owned())
                .join(", ")
        };
        Ok(
            layout
                .ok_or_else(|| format!("the schema has no message {name}; it has {}", names()))?,
        )
    }

    fn only_fitting(&self, json: Json) -> Result<&Layout, Misfit> {
        // Names rule out most messages, far more cheaply than an attempt would.
        let members = json.members().unwrap_or_default();
        let unknown = |layout: &&Layout| {
            let names = members.iter().enumerate();
            names
                .filter(|(place, (name, _))| layout.index_of(name, *place).is_none())
                .count()
        };
        let closest =
            (self.declared.iter().map(|&index| self.layouts.at(index))).min_set_by_key(unknown);
        if let [only] = closest[..] {
            return Ok(only);
        }
        let (mut fitting, mut misfits) = (Vec::new(), Vec::new());
        for layout in closest {
            match encode::encode(&self.layouts, layout, json, &mut Vec::new()) {
                Ok(()) => fitting.push(layout),
                Err(misfit) => misfits.push(format!("as {}, {misfit}", layout.name)),
            }
        }
        match fitting[..] {
            [only] => Ok(only),
            [] => Err(format!(
                "it fits no message of the schema: {}",
                misfits.iter().take(3).join("; ")
            )
            .into()),
            _ => {
                let names = fitting.iter().map(|it| &it.name).join(" and ");
                Err(
                    format!("it is ambiguous, since it fits {names}; name one in `type_name`")
                        .into(),
                )
            }
        }
    }
}
