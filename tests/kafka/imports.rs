//! Imports run one way: between the layers, and between the parts of each module.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::read_to_string,
};

use syn::{UseTree, Visibility, visit::Visit};

use crate::support::repository;

/// A module may import those in later rows only. `docs/architecture.md` has the same table.
const LAYERS: &[&[&str]] = &[
    &["cli"],
    &["server"],
    &["grpc"],
    &["operator"],
    &["session", "lag"],
    &["access"],
    &["groups"],
    &["topics", "schemas"],
    &["kafka", "telemetry"],
    &[
        "background",
        "backoff",
        "crypto",
        "files",
        "memory",
        "single_flight",
        "web",
    ],
    &["model"],
];

/// librdkafka's handles are made from the settings, and hand back the callers' own types.
const MAY_BE_IN_A_CYCLE: [&str; 2] = ["kafka", "ffi"];

type Path = Vec<String>;

/// The paths that one file names, outside its tests.
#[derive(Default)]
struct Imports {
    paths: Vec<Path>,
    public_uses: Vec<Path>,
    definitions: BTreeSet<String>,
}

fn flatten(prefix: &[String], tree: &UseTree) -> Vec<Path> {
    let with = |name: &syn::Ident| [prefix, &[name.to_string()]].concat();
    match tree {
        UseTree::Path(path) => flatten(&with(&path.ident), &path.tree),
        UseTree::Name(name) => vec![with(&name.ident)],
        UseTree::Rename(rename) => vec![with(&rename.ident)],
        UseTree::Glob(_) => vec![[prefix, &["*".into()]].concat()],
        UseTree::Group(group) => group
            .items
            .iter()
            .flat_map(|tree| flatten(prefix, tree))
            .collect(),
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.paths.extend(flatten(&[], &item.tree));
        if !matches!(item.vis, Visibility::Inherited) {
            self.public_uses.extend(flatten(&[], &item.tree));
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let segments = path
            .segments
            .iter()
            .map(|segment| segment.ident.to_string());
        self.paths.push(segments.collect());
        syn::visit::visit_path(self, path);
    }

    fn visit_item_struct(&mut self, item: &syn::ItemStruct) {
        self.definitions.insert(item.ident.to_string());
        syn::visit::visit_item_struct(self, item);
    }

    fn visit_item_enum(&mut self, item: &syn::ItemEnum) {
        self.definitions.insert(item.ident.to_string());
        syn::visit::visit_item_enum(self, item);
    }

    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_visibility(&mut self, _: &Visibility) {}
}

struct Modules(BTreeMap<Path, Imports>);

impl Modules {
    fn parse(files: impl IntoIterator<Item = (String, String)>) -> Self {
        let parse = |(file, text): (String, String)| {
            let module = file
                .trim_end_matches(".rs")
                .trim_end_matches("/mod")
                .split('/');
            let mut imports = Imports::default();
            imports.visit_file(&syn::parse_file(&text).unwrap());
            (module.map(String::from).collect(), imports)
        };
        Self(files.into_iter().map(parse).collect())
    }

    /// The module that `path` leads to from `module`, through any re-exports.
    fn resolve(&self, module: &[String], path: &[String]) -> Option<Path> {
        let (first, rest) = path.split_first()?;
        let child = [module, std::slice::from_ref(first)].concat();
        let found = |module: &[String]| self.resolve(module, rest).or(Some(module.into()));
        match first.as_str() {
            "crate" => found(&[]),
            "super" => found(module.split_last()?.1),
            _ if self.0.contains_key(&child) || child == ["api"] => found(&child),
            _ => (self.0.get(module)?.public_uses.iter()).find_map(|used| {
                let target = || self.resolve(module, used);
                match used.last()?.as_str() {
                    "*" => self
                        .resolve(module, &used[..used.len() - 1])
                        .filter(|source| self.0[source].definitions.contains(first)),
                    name => (name == first && used[0] != *first).then(target)?,
                }
            }),
        }
    }

    /// Each import, as one between two parts of the module that holds both its ends.
    fn edges(&self) -> BTreeSet<(Path, Path)> {
        let mut edges = BTreeSet::new();
        for (module, imports) in &self.0 {
            for target in imports
                .paths
                .iter()
                .filter_map(|path| self.resolve(module, path))
            {
                let shared = module
                    .iter()
                    .zip(&target)
                    .take_while(|(ours, theirs)| ours == theirs)
                    .count();
                if let Some((from, to)) = module.get(..=shared).zip(target.get(..=shared)) {
                    edges.insert((from.to_vec(), to.to_vec()));
                }
            }
        }
        edges
    }

    /// The imports that are left once all that cannot be in a cycle are removed.
    fn cycles(&self) -> Vec<String> {
        let mut edges = self.edges();
        edges.retain(|(from, _)| !from.iter().take(2).eq(MAY_BE_IN_A_CYCLE));
        loop {
            let (sources, targets): (BTreeSet<_>, BTreeSet<_>) = edges.iter().cloned().unzip();
            let count = edges.len();
            edges.retain(|(from, to)| targets.contains(from) && sources.contains(to));
            if edges.len() == count {
                let describe = |(from, to): &(Path, Path)| {
                    format!("{} imports {}", from.join("::"), to.join("::"))
                };
                return edges.iter().map(describe).collect();
            }
        }
    }
}

fn source_files() -> Vec<(String, String)> {
    let root = repository().join("src");
    let paths = glob::glob(&format!("{}/**/*.rs", root.display())).unwrap();
    let read = |path: std::path::PathBuf| {
        let name = path.strip_prefix(&root).unwrap().display().to_string();
        (name, read_to_string(path).unwrap())
    };
    let files = paths.map(Result::unwrap).map(read);
    files
        .filter(|(name, _)| name != "lib.rs" && name != "main.rs")
        .collect()
}

#[test]
fn imports_run_one_way_and_each_library_stays_in_its_module() {
    let layer = |module: &str| LAYERS.iter().position(|layer| layer.contains(&module));
    for (from, to) in Modules::parse(source_files()).edges() {
        let is_allowed = match (&from[..], &to[..]) {
            ([from], [to]) if to == "api" => layer(from) <= layer("grpc"),
            ([from], [to]) => layer(to) > layer(from),
            _ => true,
        };
        assert!(is_allowed, "{from:?} imports {to:?}");
    }
    for (name, text) in source_files() {
        let module = name.split(['/', '.']).next().unwrap();
        assert!(layer(module).is_some(), "{module} has no layer");
        for (library, homes) in [
            ("rdkafka::", &["kafka"][..]),
            ("prost", &["cli", "grpc", "schemas"]),
            ("tonic::", &["cli", "server", "grpc", "telemetry"]),
        ] {
            assert!(
                !text.contains(library) || homes.contains(&module),
                "{name} uses {library}"
            );
        }
    }
}

#[test]
fn the_parts_of_a_module_import_each_other_without_a_cycle() {
    assert_eq!(Modules::parse(source_files()).cycles(), [""; 0]);

    let files = [
        ("outer/mod.rs", "pub use one::One;"),
        ("outer/one.rs", "use crate::outer::two::Two;"),
        ("outer/two/mod.rs", ""),
        ("outer/two/inner.rs", "fn make() -> super::super::One {}"),
    ];
    let cycle = Modules::parse(files.map(|(name, text)| (name.into(), text.into()))).cycles();
    assert_eq!(
        cycle,
        [
            "outer::one imports outer::two",
            "outer::two imports outer::one"
        ]
    );
}
