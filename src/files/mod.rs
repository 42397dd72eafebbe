//! Reads the operator's files, and remembers what they held so that a change can be noticed.

pub mod table;

use std::{
    collections::BTreeMap,
    fs::File,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::model::limits::{MIB, SETTINGS_FILE_BYTES};

/// Each names its file and key, and never holds a secret.
pub type ConfigErrors = Vec<String>;

/// A hash for each file that was asked for; none if it could not be read.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Files(BTreeMap<PathBuf, Option<u64>>);

impl Files {
    pub fn bytes(&mut self, path: &Path) -> Result<Vec<u8>, String> {
        let bytes = File::open(path).and_then(|file| read_at_most(file, SETTINGS_FILE_BYTES));
        let hash = bytes.as_ref().ok().map(|bytes| {
            let mut hasher = DefaultHasher::new();
            bytes.hash(&mut hasher);
            hasher.finish()
        });
        self.0.insert(path.to_owned(), hash);
        bytes.map_err(|error| format!("{}: {error}", path.display()))
    }

    pub fn text(&mut self, path: &Path) -> Result<String, String> {
        self.bytes(path).map(|bytes| decode(&bytes))
    }

    /// The same files, as they are now.
    pub fn again(&self) -> Self {
        let mut now = Self::default();
        self.0.keys().for_each(|path| drop(now.bytes(path)));
        now
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// UTF-8, or what a byte order mark says.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

pub fn read_at_most(source: impl Read, most: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(most as u64 + 1).read_to_end(&mut bytes)? > most {
        let message = format!("larger than {} MiB", most / MIB);
        return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
    }
    Ok(bytes)
}
