//! Writes JSON as an Avro payload.
//!
//! Invariant: a union's branch is the one that the JSON names, or the only one that it fits.

use std::{borrow::Cow, collections::HashMap, fmt::Display};

use itertools::Itertools;

use super::{Avro, BRANCHES_MEMBER, Branch, Kind, Record, TYPE_MEMBER, Type, logical::uuid_of};
use crate::{
    model::{limits, varint},
    schemas::{
        input::{Class, Json, Misfit, check_room, check_unique, push_step},
        json::too_deep,
    },
};

/// Trying each branch reads a value again, which unions within unions would multiply without end.
const READS_OF_INPUT: usize = 4 * limits::NESTING;

impl Avro {
    /// `type_name` is that of the root, or of its branch if it is a union.
    pub fn encode(
        &self,
        json: Json,
        type_name: Option<&str>,
        output: &mut Vec<u8>,
    ) -> Result<(), Misfit> {
        let root = &self.types[self.root];
        let mut encoder = Encoder {
            avro: self,
            output,
            named: NamedBranches::default(),
            trial_bytes: READS_OF_INPUT * json.len(),
        };
        match (&root.kind, type_name) {
            (Kind::Union(branches), Some(name)) => {
                let index = encoder.find(branches, name);
                encoder.branch(
                    branches,
                    index.ok_or_else(|| encoder.lacks(branches))?,
                    json,
                    0,
                )
            }
            // Avro's own rules match records by their names without a namespace.
            (_, Some(name)) if name.rsplit('.').next() != root.name.rsplit('.').next() => {
                Err(format!(
                    "the schema's type is {}, and `type_name` is {name}",
                    root.name
                )
                .into())
            }
            // Confluent's serializers write such a value without its length.
            (Kind::Binary(None, meaning), _) => {
                output.extend(meaning.content_of(json, None)?);
                Ok(())
            }
            _ => encoder.value(root, json, 0),
        }
    }
}

/// What [`BRANCHES_MEMBER`] says in the innermost record.
#[derive(Default)]
struct NamedBranches<'a> {
    by_path: HashMap<Cow<'a, str>, Cow<'a, str>>,
    /// From that record to the present value. It stays empty if there are none.
    path: String,
}

struct Encoder<'a> {
    avro: &'a Avro,
    output: &'a mut Vec<u8>,
    named: NamedBranches<'a>,
    /// How much more JSON it may read in trying branches.
    trial_bytes: usize,
}

impl<'a> Encoder<'a> {
    fn value(&mut self, of: &Type, json: Json<'a>, depth: usize) -> Result<(), Misfit> {
        match &of.kind {
            _ if depth > limits::NESTING => return Err(too_deep().into()),
            Kind::Union(branches) => return self.union(branches, json, depth),
            Kind::Record(record) => return self.record(&of.name, record, json, depth),
            &Kind::Array(item_type) => {
                let items = json.items()?;
                self.begin_block(items.len());
                for (index, item) in items.into_iter().enumerate() {
                    self.child(index, item_type, item, depth)?;
                }
            }
            &Kind::Map(value_type) => {
                let members = json.members()?;
                check_unique(members.iter().map(|(name, _)| name))?;
                self.begin_block(members.len());
                for (name, value) in members {
                    put_bytes(self.output, name.as_bytes());
                    self.child(name, value_type, value, depth)?;
                }
            }
            scalar => return write_scalar(scalar, json, self.output),
        }
        // A block of no items ends the array or the map.
        self.output.push(0);
        Ok(())
    }

    fn begin_block(&mut self, count: usize) {
        if count > 0 {
            varint::put(self.output, count as i64);
        }
    }

    fn child(
        &mut self,
        step: impl Display,
        type_index: usize,
        json: Json<'a>,
        depth: usize,
    ) -> Result<(), Misfit> {
        let length = self.named.path.len();
        if !self.named.by_path.is_empty() {
            push_step(&mut self.named.path, &step);
        }
        let written = self.value(&self.avro.types[type_index], json, depth + 1);
        self.named.path.truncate(length);
        written.map_err(|misfit| misfit.within(step))
    }

    fn record(
        &mut self,
        name: &str,
        record: &Record,
        json: Json<'a>,
        depth: usize,
    ) -> Result<(), Misfit> {
        let mut values = vec![None; record.fields.len()];
        let mut named = NamedBranches::default();
        for (place, (member, value)) in json.members()?.into_iter().enumerate() {
            // Members usually come in the order of the fields.
            let is_in_place = (record.fields.get(place)).is_some_and(|field| field.name == member);
            let index = is_in_place
                .then_some(place)
                .or_else(|| record.indexes.get(&*member).copied());
            let taken = match (index, &*member) {
                (Some(index), _) if values[index].replace(value).is_some() => {
                    Err(Misfit::repeated())
                }
                (Some(_), _) => Ok(()),
                (None, TYPE_MEMBER) if value.text().is_ok_and(|given| given == name) => Ok(()),
                (None, TYPE_MEMBER) => Err(format!("the type here is {name}").into()),
                (None, BRANCHES_MEMBER) => names_in(value).map(|by_path| named.by_path = by_path),
                (None, _) => Err(format!("{name} has no such field").into()),
            };
            taken.map_err(|misfit| misfit.within(member))?;
        }
        let outer = std::mem::replace(&mut self.named, named);
        let written =
            (record.fields.iter().zip(values)).try_for_each(|(field, value)| match value {
                Some(value) => self.child(&field.name, field.type_index, value, depth),
                None => (self.avro.write_default_of(field, depth + 1, self.output))
                    .and_then(|()| check_room(self.output))
                    .map_err(|misfit| misfit.within(&field.name)),
            });
        self.named = outer;
        written
    }

    fn union(&mut self, branches: &[Branch], json: Json<'a>, depth: usize) -> Result<(), Misfit> {
        let (types, class) = (&self.avro.types, json.class());
        let kinds = || branches.iter().map(|it| &types[it.type_index].kind);
        let usual = || kinds().positions(move |kind| kind.class() == class);
        let unusual = || kinds().positions(move |kind| kind.other_class() == Some(class));
        if let Ok(only) = usual().chain(unusual()).exactly_one() {
            return self.branch(branches, only, json, depth);
        }
        // A handler may have changed the value since it was named, so this name only breaks a tie.
        let by_path = self.named.by_path.get(&*self.named.path);
        if let Some(index) = by_path.and_then(|name| self.find(branches, name))
            && self.try_branch(branches, index, json, depth)?.is_ok()
        {
            return Ok(());
        }
        if let Some(index) = self.named_by_member(branches, json)? {
            return self.branch(branches, index, json, depth);
        }
        let mut misfits = Vec::new();
        for candidates in [usual().collect_vec(), unusual().collect_vec()] {
            let (start, mut fitting, mut payload) = (self.output.len(), Vec::new(), Vec::new());
            for index in candidates {
                let name = &types[branches[index].type_index].name;
                match self.try_branch(branches, index, json, depth)? {
                    Ok(()) => {
                        fitting.push(name);
                        payload = self.output.split_off(start);
                    }
                    Err(misfit) => misfits.push(format!("as {name}, {misfit}")),
                }
            }
            match fitting[..] {
                [] => {}
                [_] => {
                    self.output.extend(payload);
                    return Ok(());
                }
                _ => return Err(ambiguous(&fitting.iter().join(" and "), class)),
            }
        }
        if misfits.is_empty() {
            let fault = format!(
                "it is {class}, and the union has only {}",
                self.names(branches)
            );
            return Err(fault.into());
        }
        Err(format!(
            "it fits no branch of the union: {}",
            misfits.iter().take(3).join("; ")
        )
        .into())
    }

    fn named_by_member(&self, branches: &[Branch], json: Json) -> Result<Option<usize>, Misfit> {
        let members = if json.class() == Class::Object {
            json.members()?
        } else {
            Vec::new()
        };
        let given = members.iter().find(|(name, _)| name == TYPE_MEMBER);
        let index = given.and_then(|(_, name)| self.find(branches, &name.text().ok()?));
        Ok(index.filter(|&index| {
            let kind = &self.avro.types[branches[index].type_index].kind;
            matches!(kind, Kind::Record(record) if !record.indexes.contains_key(TYPE_MEMBER))
        }))
    }

    /// The outer error ends all tries. After the inner one, nothing has been written.
    fn try_branch(
        &mut self,
        branches: &[Branch],
        index: usize,
        json: Json<'a>,
        depth: usize,
    ) -> Result<Result<(), Misfit>, Misfit> {
        let start = self.output.len();
        self.trial_bytes = self.trial_bytes.saturating_sub(json.len());
        let written = (self.trial_bytes > 0).then(|| self.branch(branches, index, json, depth));
        if written.as_ref().is_some_and(Result::is_err) {
            self.output.truncate(start);
        }
        let fault = || {
            format!("its unions have too many branches to try; name each with `{TYPE_MEMBER}`")
                .into()
        };
        written.filter(|_| self.trial_bytes > 0).ok_or_else(fault)
    }

    fn branch(
        &mut self,
        branches: &[Branch],
        index: usize,
        json: Json<'a>,
        depth: usize,
    ) -> Result<(), Misfit> {
        varint::put(self.output, index as i64);
        self.value(&self.avro.types[branches[index].type_index], json, depth)
    }

    fn find(&self, branches: &[Branch], name: &str) -> Option<usize> {
        (branches.iter()).position(|it| &*self.avro.types[it.type_index].name == name)
    }

    fn names(&self, branches: &[Branch]) -> String {
        (branches.iter())
            .map(|it| &self.avro.types[it.type_index].name)
            .join(", ")
    }

    fn lacks(&self, branches: &[Branch]) -> Misfit {
        format!("`type_name` must be one of {}", self.names(branches)).into()
    }
}

fn names_in<'a>(json: Json<'a>) -> Result<HashMap<Cow<'a, str>, Cow<'a, str>>, Misfit> {
    let members = json.members()?.into_iter();
    members
        .map(|(path, name)| Ok((path, name.text()?)))
        .collect()
}

fn ambiguous(names: &str, class: Class) -> Misfit {
    let remedy = match class {
        Class::Object => format!("give it the member `{TYPE_MEMBER}`"),
        _ => {
            format!("name one in `{BRANCHES_MEMBER}` of its record, or at the root in `type_name`")
        }
    };
    format!("it is ambiguous, since it fits the union's {names}; {remedy}").into()
}

pub(super) fn put_bytes(output: &mut Vec<u8>, content: &[u8]) {
    varint::put(output, content.len() as i64);
    output.extend_from_slice(content);
}

/// Apart from [`Encoder::value`], so that its locals do not take stack at every level.
#[inline(never)]
fn write_scalar(kind: &Kind, json: Json, output: &mut Vec<u8>) -> Result<(), Misfit> {
    match kind {
        Kind::Boolean => output.push(json.boolean()?.into()),
        Kind::Int => varint::put(output, json.integer::<i32>()?.into()),
        Kind::Long => varint::put(output, json.integer()?),
        Kind::Float => output.extend(json.float::<f32>()?.to_le_bytes()),
        Kind::Double => output.extend(json.float::<f64>()?.to_le_bytes()),
        &Kind::String { is_uuid } => {
            if is_uuid {
                uuid_of(json)?;
            }
            put_bytes(output, json.text()?.as_bytes());
        }
        Kind::Enum(symbols) => {
            let given = json.text()?;
            let index = symbols.iter().position(|symbol| *symbol == given);
            let fault = || {
                format!(
                    "it is none of the symbols {}",
                    symbols.iter().take(20).join(", ")
                )
            };
            varint::put(output, index.ok_or_else(fault)? as i64);
        }
        Kind::Binary(None, meaning) => put_bytes(output, &meaning.content_of(json, None)?),
        &Kind::Binary(size, meaning) => output.extend(meaning.content_of(json, size)?),
        Kind::Time(time) => varint::put(output, time.count_of(json)?),
        _ => json.expect(Class::Null)?,
    }
    check_room(output)
}
