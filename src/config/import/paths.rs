//! The paths in a server's command line: what they mean, and which of them its sandbox gets.

use std::path::{Component, Path, PathBuf};

use serde_json::{Value, json};

use super::variables::{Surroundings, USER_HOME, WORKSPACE_FOLDER};

const SCRIPT_EXTENSIONS: [&str; 5] = ["js", "mjs", "cjs", "ts", "py"];

pub(super) struct Paths<'a> {
    pub surroundings: &'a dyn Surroundings,
    /// What relative paths start from. If it is relative itself, it starts from the file's own project.
    pub base: PathBuf,
}

impl Paths<'_> {
    fn home(&self) -> Option<PathBuf> {
        self.surroundings.variable(USER_HOME).map(PathBuf::from)
    }

    /// A server starts in a home of its own, so `~` and relative paths would mean something else there.
    pub fn with_absolute_path(&self, word: &str) -> String {
        let (flag, path) = split_flag(word);
        let absolute = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => self
                .home()
                .map(|home| home.join(rest.trim_start_matches('/'))),
            _ if path.starts_with('/') || !path.contains(['/', '.']) => None,
            _ => {
                let project = self
                    .surroundings
                    .variable(WORKSPACE_FOLDER)
                    .unwrap_or_default();
                Some(Path::new(&project).join(&self.base).join(path))
                    .filter(|joined| joined.is_absolute() && self.surroundings.exists(joined))
            }
        };
        absolute.map_or_else(
            || word.to_owned(),
            |path| format!("{flag}{}", without_dots(&path).display()),
        )
    }

    pub fn sandbox(
        &self,
        args: &[String],
        cwd: Option<&str>,
        is_writable: bool,
        warnings: &mut Vec<String>,
    ) -> Value {
        let mut read = Vec::from_iter(cwd.map(PathBuf::from));
        let mut write = Vec::new();
        let paths = args
            .iter()
            .map(|argument| Path::new(split_flag(argument).1));
        for path in paths.filter(|path| path.is_absolute()).map(without_dots) {
            let shown = path.display();
            let is_script = path
                .extension()
                .is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known));
            if !self.surroundings.exists(&path) {
                warnings.push(format!("{shown} is no file or folder on toolgate's machine, so the server cannot read it"));
            } else if is_script {
                read.push(self.project_of(&path).unwrap_or(&path).to_owned());
            } else if !is_writable {
                warnings.push(format!(
                    "it can read {shown}, and writes there only if that is in `sandbox.write`"
                ));
                read.push(path);
            } else {
                if !self.surroundings.exists(&path.join(".")) {
                    warnings.push(format!("it can change {shown}, but make no file beside it; a database needs its folder in `sandbox.write`"));
                }
                write.push(path);
            }
        }
        let lists = [("read", read), ("write", write)]
            .into_iter()
            .filter(|(_, paths)| !paths.is_empty());
        lists.map(|(key, paths)| (key, json!(paths))).collect()
    }

    /// The folder that has a script's own modules and its packages. It is never the user's home, or a folder at the top.
    fn project_of<'p>(&self, script: &'p Path) -> Option<&'p Path> {
        if let Some(packages) = script
            .ancestors()
            .filter(|folder| folder.ends_with("node_modules"))
            .last()
        {
            return Some(packages);
        }
        let home = self.home();
        let is_project =
            |folder: &&Path| Some(*folder) != home.as_deref() && folder.components().count() > 2;
        let mut folders = script.ancestors().skip(1).take(3).take_while(is_project);
        let has_manifest = |folder: &&Path| {
            ["package.json", "pyproject.toml"]
                .iter()
                .any(|file| self.surroundings.exists(&folder.join(file)))
        };
        folders.clone().find(has_manifest).or(folders.next())
    }
}

/// Splits `--root=/srv` after its `=`.
fn split_flag(argument: &str) -> (&str, &str) {
    let end = argument.find('=').filter(|_| argument.starts_with('-'));
    argument.split_at(end.map_or(0, |end| end + 1))
}

fn without_dots(path: &Path) -> PathBuf {
    let mut plain = PathBuf::new();
    for part in path.components() {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
    }
    plain
}
