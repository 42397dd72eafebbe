//! Compiles a Protobuf schema from what the registry sent, and from what is built in.

use std::collections::{HashMap, HashSet};

use base64::{Engine, engine::general_purpose::STANDARD};
use itertools::Itertools;
use prost::Message;
use prost_reflect::FileDescriptor;
use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    UninterpretedOption,
};
use protox::{
    Compiler, Error,
    file::{File, FileResolver, GoogleFileResolver},
};
use regex::Regex;

use crate::{
    model::limits,
    schemas::json::{Cause, too_deep},
};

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

const NO_EDITIONS: &str = "it uses Protobuf editions, and only proto2 and proto3 are supported";

pub struct Compiled {
    /// The file whose messages a payload's indexes count.
    pub file: FileDescriptor,
    /// The full names of the types that the map fields of its text stand for, which are not counted.
    pub generated: HashSet<String>,
}

pub fn compile(text: String, references: Vec<(String, String)>) -> Result<Compiled, Cause> {
    let texts = HashMap::from_iter(references.into_iter().chain([(ROOT_FILE.into(), text)]));
    let mut compiler = Compiler::with_file_resolver(Files(texts.clone()));
    (compiler.open_file(ROOT_FILE)).map_err(|error| error.to_string())?;
    let mut file = (compiler.descriptor_pool().get_file_by_name(ROOT_FILE)).ok_or("it is empty")?;
    // Confluent takes a file with nothing but one public import for the file that it imports.
    if file.messages().len() + file.enums().len() == 0
        && let Ok(imported) = file.public_dependencies().exactly_one().map_err(drop)
    {
        file = imported;
    }
    let source = texts
        .get(file.name())
        .and_then(|text| parse_file(file.name(), text).ok());
    let locations = source
        .and_then(|it| it.source_code_info)
        .map(|it| it.location);
    let declared = locations.map(|all| HashSet::<_>::from_iter(all.into_iter().map(|it| it.path)));
    let pool = file.parent_pool();
    let generated = pool.all_messages().filter(|it| {
        it.is_map_entry()
            && declared
                .as_ref()
                .is_some_and(|paths| !paths.contains(it.path()))
    });
    let generated = generated.map(|it| it.full_name().to_owned()).collect();
    Ok(Compiled { file, generated })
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
            let mut file = parse_file(name, text)?;
            simplify_file(&mut file);
            Ok(File::from_file_descriptor_proto(file))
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
fn parse_file(name: &str, text: &str) -> Result<FileDescriptorProto, Error> {
    let text = text.trim_start_matches('\u{feff}');
    if let Ok(encoded) = STANDARD.decode(text.trim()) {
        let mut file = FileDescriptorProto::decode(&encoded[..]).map_err(Error::new)?;
        // The compiler panics at any other.
        if !matches!(file.syntax(), "" | "proto2" | "proto3") {
            return Err(Error::new(NO_EDITIONS));
        }
        file.syntax.take_if(|it| it.is_empty());
        (file.name, file.source_code_info) = (Some(name.to_owned()), None);
        return Ok(file);
    }
    let mut depths = text.bytes().scan(0_usize, |depth, byte| {
        *depth = (*depth + usize::from(byte == b'{')).saturating_sub((byte == b'}').into());
        Some(*depth)
    });
    if depths.any(|depth| depth > limits::NESTING) {
        return Err(Error::new(too_deep()));
    }
    let is_edition = |line: &str| {
        line.split('=')
            .next()
            .is_some_and(|it| it.trim() == "edition")
    };
    // The parser refuses `-inf` and `-nan`. Only options have them, which do not change the wire format.
    let negative = Regex::new(r"(?<before>[=:]\s*)-(?<word>inf|nan)\b").map_err(Error::new)?;
    match File::from_source(name, &negative.replace_all(text, "$before$word")) {
        Ok(file) => Ok(file.file_descriptor_proto().clone()),
        Err(_) if text.lines().any(is_edition) => Err(Error::new(NO_EDITIONS)),
        Err(error) => Err(error),
    }
}

/// Drops what says nothing of the wire format. The compiler is stricter about that than Confluent.
fn simplify_file(file: &mut FileDescriptorProto) {
    (file.options, file.source_code_info) = (None, None);
    file.service.clear();
    file.message_type.iter_mut().for_each(simplify_message);
    file.enum_type.iter_mut().for_each(simplify_enum);
    file.extension.iter_mut().for_each(simplify_field);
}

fn simplify_message(message: &mut DescriptorProto) {
    if let Some(options) = &mut message.options {
        keep_only("map_entry", &mut options.uninterpreted_option);
    }
    message.nested_type.iter_mut().for_each(simplify_message);
    message.enum_type.iter_mut().for_each(simplify_enum);
    (message.field.iter_mut().chain(&mut message.extension)).for_each(simplify_field);
    message
        .oneof_decl
        .iter_mut()
        .for_each(|it| it.options = None);
    (message.extension_range.iter_mut()).for_each(|it| it.options = None);
    // In proto2, `bin_no` and `binNo` may both exist, although they have one JSON name.
    let folded = |field: &FieldDescriptorProto| field.name().replace('_', "").to_lowercase();
    let counts = message.field.iter().counts_by(folded);
    for field in message
        .field
        .iter_mut()
        .filter(|it| counts[&folded(it)] > 1)
    {
        field.json_name = field.name.clone();
    }
}

fn simplify_field(field: &mut FieldDescriptorProto) {
    field.default_value = None;
    if let Some(options) = &mut field.options {
        keep_only("packed", &mut options.uninterpreted_option);
    }
}

fn simplify_enum(values: &mut EnumDescriptorProto) {
    if let Some(options) = &mut values.options {
        keep_only("allow_alias", &mut options.uninterpreted_option);
    }
    values.value.iter_mut().for_each(|it| it.options = None);
}

fn keep_only(name: &str, options: &mut Vec<UninterpretedOption>) {
    options.retain(
        |it| matches!(&it.name[..], [part] if part.name_part == name && !part.is_extension),
    );
}
