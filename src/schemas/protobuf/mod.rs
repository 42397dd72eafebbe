//! Parses a Protobuf schema, and finds the message that a payload names.

mod decode;
mod layout;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use base64::{Engine, engine::general_purpose::STANDARD};
use layout::{Layout, Layouts};
use prost::Message;
use prost_reflect::FileDescriptor;
use prost_types::FileDescriptorProto;
use protox::{
    Compiler, Error,
    file::{File, FileResolver, GoogleFileResolver},
};

use super::json::{Cause, JsonWriter, too_deep};
use crate::model::{limits, varint};

const ROOT_FILE: &str = "registered-schema.proto";
/// A registry lists no reference for these, since its own serializers have them built in.
const BUILT_IN: [(&str, &str); 3] = [
    ("google/type/", include_str!("built_in/google_types.proto")),
    (
        "confluent/type/",
        include_str!("built_in/confluent_types.proto"),
    ),
    (
        "confluent/meta.proto",
        include_str!("built_in/confluent_meta.proto"),
    ),
];
const BUILT_IN_FOLDER: &str = "built-in/";

pub struct Protobuf {
    file: FileDescriptor,
    layouts: Layouts,
}

/// Has only what the registry sent and what is built in.
struct Files(HashMap<String, String>);

impl FileResolver for Files {
    fn open_file(&self, name: &str) -> Result<File, Error> {
        let built_in = |name: &str| BUILT_IN.iter().find(|(start, _)| name.starts_with(start));
        if let Ok(well_known) = GoogleFileResolver::new().open_file(name) {
            Ok(well_known)
        } else if let Some((_, text)) = name.strip_prefix(BUILT_IN_FOLDER).and_then(built_in) {
            File::from_source(name, text)
        } else if let Some(text) = self.0.get(name).filter(|_| !is_built_in(name)) {
            parse_file(name, text)
        } else if let Some((start, _)) = built_in(name) {
            let import = format!("{BUILT_IN_FOLDER}{start}all.proto");
            File::from_source(
                name,
                &format!("syntax = 'proto3'; import public '{import}';"),
            )
        } else {
            Err(Error::file_not_found(name))
        }
    }
}

/// Even where a registry has its own copy, which would define the same types again.
fn is_built_in(name: &str) -> bool {
    BUILT_IN.iter().any(|(start, _)| name.starts_with(start))
}

/// A registry may return a schema as it was registered: as text, or as a descriptor in base64.
fn parse_file(name: &str, text: &str) -> Result<File, Error> {
    if let Ok(encoded) = STANDARD.decode(text.trim()) {
        let mut file = FileDescriptorProto::decode(&encoded[..]).map_err(Error::new)?;
        file.name = Some(name.to_owned());
        return Ok(File::from_file_descriptor_proto(file));
    }
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub((byte == b'}').into());
        Some(*depth)
    });
    match depths.any(|depth| depth > limits::NESTING) {
        true => Err(Error::new(too_deep())),
        false => File::from_source(name, text),
    }
}

impl Protobuf {
    pub fn parse(text: String, references: Vec<(String, String)>) -> Result<Self, Cause> {
        let files = references.into_iter().chain([(ROOT_FILE.into(), text)]);
        let mut compiler = Compiler::with_file_resolver(Files(files.collect()));
        (compiler.open_file(ROOT_FILE)).map_err(|error| error.to_string())?;
        let pool = compiler.descriptor_pool();
        Ok(Self {
            file: pool.get_file_by_name(ROOT_FILE).ok_or("it is empty")?,
            layouts: Layouts::of(&pool),
        })
    }

    /// Takes the path of indexes that names a message of the file.
    pub fn message(&self, indexes: &mut &[u8]) -> Result<&Layout, Cause> {
        let mut next = || usize::try_from(varint::take(indexes)?).ok();
        let mut find = || {
            let count = next()?;
            let first = if count == 0 { 0 } else { next()? };
            (1..count).try_fold(self.file.messages().nth(first)?, |outer, _| {
                let index = next()?;
                // Java's serializer does not count the types that map fields generate.
                let declared = || (outer.child_messages()).filter(|inner| !inner.is_map_entry());
                let inner = outer.child_messages().nth(index);
                (inner.filter(|inner| !inner.is_map_entry())).or_else(|| declared().nth(index))
            })
        };
        let layout = find().and_then(|message| self.layouts.find(message.full_name()));
        Ok(layout.ok_or("its message indexes name no message of the schema")?)
    }

    pub fn decode(
        &self,
        message: &Layout,
        payload: &[u8],
        json: &mut JsonWriter,
    ) -> Result<(), Cause> {
        decode::decode(&self.layouts, message, payload, json)
    }
}
