//! Finds the values that paths name in a call's arguments.

use smallvec::{SmallVec, smallvec};

use crate::json::{Json, Kind};
use crate::openapi::{may_collide, starts_differently};

#[derive(Clone, Copy)]
pub enum Found<'a> {
    /// Neither a list nor null.
    Value(Json<'a>),
    /// It is absent or null, or a list on the way to it is empty.
    Missing,
    /// The upstream may read something there that the rule cannot: the path ends early, or a key is spelt in another way.
    Unclear,
}

impl<'a> Found<'a> {
    pub fn value(self) -> Option<Json<'a>> {
        match self {
            Self::Value(value) => Some(value),
            Self::Missing | Self::Unclear => None,
        }
    }
}

/// A call's arguments, with the schema of its tool.
#[derive(Clone, Copy)]
pub struct Arguments<'a> {
    pub root: Json<'a>,
    pub schema: &'a [u8],
}

/// Paths, each with an id, by the keys that they share. So one walk of the arguments serves them all.
#[derive(Default)]
pub struct PathTree {
    /// The ids of the paths that end here.
    ends: Vec<usize>,
    branches: Vec<Branch>,
}

struct Branch {
    key: Box<str>,
    /// Those that take this branch, from its key on.
    paths: Vec<(usize, Box<str>)>,
    tree: PathTree,
}

impl PathTree {
    pub fn of<'p>(paths: impl IntoIterator<Item = (usize, &'p str)>) -> Self {
        let mut tree = Self::default();
        for (id, path) in paths {
            tree.add(id, path);
        }
        tree
    }

    fn add(&mut self, id: usize, path: &str) {
        if path.is_empty() {
            return self.ends.push(id);
        }
        let (key, rest) = path.split_once('.').unwrap_or((path, ""));
        let known = self.branches.iter().position(|branch| *branch.key == *key);
        let branch = match known {
            Some(index) => &mut self.branches[index],
            None => self.branches.push_mut(Branch {
                key: key.into(),
                paths: Vec::new(),
                tree: Self::default(),
            }),
        };
        branch.paths.push((id, path.into()));
        branch.tree.add(id, rest);
    }

    fn ids_in_branches(&self) -> impl Iterator<Item = usize> {
        let paths = self.branches.iter().flat_map(|branch| &branch.paths);
        paths.map(|(id, _)| *id)
    }
}

type Visit<'v, 'a> = &'v mut dyn FnMut(usize, Found<'a>);

impl<'a> Arguments<'a> {
    /// Calls `visit` at least once for each path, and once for each element of each list on its way.
    pub fn for_each_value(self, paths: &PathTree, visit: Visit<'_, 'a>) {
        self.for_each_in(self.root, paths, visit);
    }

    fn for_each_in(&self, value: Json<'a>, tree: &PathTree, visit: Visit<'_, 'a>) {
        match value.kind() {
            Kind::Null | Kind::Array { len: 0, .. } => {
                for id in tree.ends.iter().copied().chain(tree.ids_in_branches()) {
                    visit(id, Found::Missing);
                }
            }
            Kind::Array { .. } => {
                for item in value.items() {
                    self.for_each_in(item, tree, visit);
                }
            }
            kind => {
                for id in &tree.ends {
                    visit(*id, Found::Value(value));
                }
                match kind {
                    _ if tree.branches.is_empty() => {}
                    Kind::Object { .. } => self.for_each_in_object(value, &tree.branches, visit),
                    _ => tree
                        .ids_in_branches()
                        .for_each(|id| visit(id, Found::Unclear)),
                }
            }
        }
    }

    #[inline(never)]
    fn for_each_in_object(&self, object: Json<'a>, branches: &[Branch], visit: Visit<'_, 'a>) {
        let mut is_taken: SmallVec<[bool; 16]> = smallvec![false; branches.len()];
        let is_taken = is_taken.as_mut_slice();
        for (key, member) in object.members() {
            for (index, branch) in branches.iter().enumerate() {
                if starts_differently(key, &branch.key) {
                    continue;
                }
                if *key == *branch.key {
                    is_taken[index] = true;
                    self.for_each_in(member, &branch.tree, visit);
                } else {
                    self.for_each_in_similar(key, member, branch, visit);
                }
            }
        }
        for (index, branch) in branches.iter().enumerate() {
            if !is_taken[index] {
                self.report_missing(object, branch, visit);
            }
        }
    }

    /// For a member whose key is not the branch's, but may have dots of its own, or be another spelling.
    fn for_each_in_similar(
        &self,
        key: &str,
        member: Json<'a>,
        branch: &Branch,
        visit: Visit<'_, 'a>,
    ) {
        for (id, path) in &branch.paths {
            if let Some(rest) = self.after_dotted_key(path, key) {
                self.for_each_in(member, &PathTree::of([(*id, rest)]), visit);
            } else if may_collide(key, path) {
                visit(*id, Found::Unclear);
            }
        }
    }

    fn report_missing(&self, object: Json<'a>, branch: &Branch, visit: Visit<'_, 'a>) {
        for (id, path) in &branch.paths {
            let is_there =
                |key| self.after_dotted_key(path, key).is_some() || may_collide(key, path);
            if !object.members().any(|(key, _)| is_there(key)) {
                visit(*id, Found::Missing);
            }
        }
    }

    /// A key with dots of its own that the schema does not declare may be ignored upstream, and so hide that a value is missing.
    fn after_dotted_key<'p>(&self, path: &'p str, key: &str) -> Option<&'p str> {
        let rest = after_key(path, key)?;
        memchr::memmem::find(self.schema, format!(r#""{key}":"#).as_bytes()).map(|_| rest)
    }
}

/// The rest of `path`, if that starts with `key`.
pub fn after_key<'a>(path: &'a str, key: &str) -> Option<&'a str> {
    match path.strip_prefix(key)? {
        "" => Some(""),
        rest => rest.strip_prefix('.'),
    }
}
