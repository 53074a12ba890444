//! Builds the file system that a confined program sees. What is not mounted here does not exist for it.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Context;
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::unistd::{chdir, pivot_root};
use nix::{NixPath, errno::Errno, libc};

use super::{CERTIFICATE_VARIABLES, CONFINED_HOME, Confinement, Plan};

const PROGRAMS: [&str; 8] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/home/linuxbrew/.linuxbrew",
];
/// What programs need of `/etc`. The rest can hold secrets.
const SETTINGS: &str = "alternatives ca-certificates fonts hosts ld.so.cache localtime mime.types os-release pki/ca-trust \
    pki/tls/cert.pem pki/tls/certs protocols services ssl/cert.pem ssl/certs ssl/openssl.cnf";
const DEVICES: [&str; 5] = ["full", "null", "random", "urandom", "zero"];
/// What an installation has beside its `bin`.
const INSTALLATION: [&str; 5] = ["bin", "lib", "lib64", "libexec", "pyvenv.cfg"];
const TEMPORARY: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];
/// For `/tmp`, which is in memory.
const ROOT_OPTIONS: &str = "size=256m,nr_inodes=64k,mode=755";
const NONE: Option<&str> = None;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Read,
    Write,
}

struct Root<'a>(&'a Path);

pub fn enter_root(plan: &Plan, confinement: &Confinement, user_id: u32) -> anyhow::Result<()> {
    let root = Root(&confinement.root);
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
    root.mount_new("tmpfs", "/", MsFlags::empty(), ROOT_OPTIONS)?;
    root.add_own_files(user_id)?;
    for folder in TEMPORARY {
        root.bind(&root.path(folder), folder.as_ref(), Access::Write)?;
    }

    let system = PROGRAMS.iter().map(PathBuf::from);
    let system = system.chain(
        SETTINGS
            .split_whitespace()
            .map(|name| Path::new("/etc").join(name)),
    );
    let certificates = CERTIFICATE_VARIABLES
        .iter()
        .filter_map(|name| plan.env.get(*name))
        .map(PathBuf::from);
    let settings = &confinement.settings;
    // In a folder that it may change, the program could have left a link to anywhere. It sees that folder in any case.
    let is_needed = |path: &PathBuf| {
        let is_writable = settings
            .write
            .iter()
            .any(|writable| path.starts_with(writable));
        let is_private = path
            .canonicalize()
            .is_ok_and(|real| real.starts_with(&confinement.data_folder));
        path.is_absolute() && !is_writable && !is_private
    };
    let own = installation_of(&plan.program)
        .into_iter()
        .chain(certificates)
        .filter(is_needed);
    let readable = system.chain(own).filter(|path| path.exists());
    let mut paths = Vec::from_iter(readable.map(|path| (path, Access::Read)));
    for (named, access) in [
        (&settings.read, Access::Read),
        (&settings.write, Access::Write),
    ] {
        paths.extend(named.iter().map(|path| (path.as_ref().to_owned(), access)));
    }
    paths.extend(DEVICES.map(|name| (Path::new("/dev").join(name), Access::Write)));
    // A folder comes before what it holds, and so does not hide it.
    paths.sort();
    for (path, access) in &paths {
        root.bind(path, path, *access)
            .with_context(|| format!("cannot use {}", path.display()))?;
        // The data folder may be among the system's programs.
        if let Ok(rest) = confinement.data_folder.strip_prefix(path.canonicalize()?) {
            root.mount_new("tmpfs", path.join(rest), MsFlags::MS_RDONLY, "")?;
        }
    }
    root.bind(&plan.home, CONFINED_HOME.as_ref(), Access::Write)?;
    // Where toolgate runs as root, so does the program, and root needs no capability to change some of `/proc/sys`.
    root.mount_new("proc", "/proc", MsFlags::MS_RDONLY | MsFlags::MS_NOEXEC, "")?;

    // A write to a folder that exists only to hold a mount must fail, because it would be lost when the program stops.
    let is_mounted = |folder: &Path| paths.iter().any(|(path, _)| folder.starts_with(path));
    let below_temporary = paths.iter().filter_map(|(path, _)| {
        path.ancestors().find(|folder| {
            folder
                .parent()
                .is_some_and(|parent| TEMPORARY.map(Path::new).contains(&parent))
        })
    });
    for folder in BTreeSet::from_iter(below_temporary.filter(|folder| !is_mounted(folder))) {
        root.bind(&root.path(folder), folder, Access::Write)?;
        make_read_only(&root.path(folder), 0)?;
    }
    make_read_only(root.0, 0)?;

    chdir(root.0)?;
    pivot_root(".", ".")?;
    umount2(".", MntFlags::MNT_DETACH)?;
    Ok(chdir("/")?)
}

/// What a program needs that is installed elsewhere, as Node is by nvm.
fn installation_of(program: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::new();
    for file in [program.to_owned()]
        .into_iter()
        .chain(program.canonicalize())
    {
        let is_system = PROGRAMS.iter().any(|system| file.starts_with(system));
        match file.parent() {
            _ if is_system || paths.iter().any(|path| file.starts_with(path)) => {}
            Some(folder) if folder.ends_with("bin") => {
                paths.extend(INSTALLATION.map(|name| folder.with_file_name(name)))
            }
            _ => paths.push(file),
        }
    }
    paths
}

impl Root<'_> {
    fn path(&self, inside: impl AsRef<Path>) -> PathBuf {
        let inside = inside.as_ref();
        self.0.join(inside.strip_prefix("/").unwrap_or(inside))
    }

    fn mount_new(
        &self,
        kind: &str,
        at: impl AsRef<Path>,
        flags: MsFlags,
        options: &str,
    ) -> anyhow::Result<()> {
        let target = self.path(at);
        fs::create_dir_all(&target)?;
        let flags = flags | MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
        mount(Some(kind), &target, Some(kind), flags, Some(options))
            .with_context(|| format!("cannot mount {kind}"))
    }

    fn add_own_files(&self, user_id: u32) -> std::io::Result<()> {
        for folder in TEMPORARY.iter().chain(&["/etc"]) {
            fs::create_dir_all(self.path(folder))?;
        }
        fs::write(
            self.path("/etc/passwd"),
            format!("server:x:{user_id}:{user_id}::{CONFINED_HOME}:/bin/sh\n"),
        )?;
        fs::write(self.path("/etc/group"), format!("server:x:{user_id}:\n"))?;
        fs::write(self.path("/etc/nsswitch.conf"), "hosts: files dns\n")?;
        let outside = fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
        let search = outside
            .lines()
            .find(|line| line.starts_with("search"))
            .unwrap_or_default();
        fs::write(
            self.path("/etc/resolv.conf"),
            format!("nameserver 127.0.0.1\n{search}\n"),
        )?;
        symlink("/proc/self/fd", self.path("/dev/fd"))?;
        for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
            symlink(
                format!("/proc/self/fd/{number}"),
                self.path("/dev").join(name),
            )?;
        }
        Ok(())
    }

    fn bind(&self, source: &Path, at: &Path, access: Access) -> anyhow::Result<()> {
        let target = self.path(at);
        if source.metadata()?.is_dir() {
            fs::create_dir_all(&target)?;
        } else if !target.exists() {
            fs::create_dir_all(target.parent().unwrap_or(self.0))?;
            fs::write(&target, "")?;
        }
        mount(
            Some(source),
            &target,
            NONE,
            MsFlags::MS_BIND | MsFlags::MS_REC,
            NONE,
        )?;
        if access == Access::Read {
            make_read_only(&target, libc::AT_RECURSIVE)?;
        }
        Ok(())
    }
}

/// Unlike a remount, this can cover the mounts below `target` too.
fn make_read_only(target: &Path, flags: libc::c_int) -> nix::Result<()> {
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_RDONLY,
        attr_clr: 0,
        propagation: 0,
        userns_fd: 0,
    };
    // SAFETY: the path ends in NUL, and the size is that of `attributes`. The kernel only reads them.
    #[expect(unsafe_code, reason = "nix has no wrapper")]
    let result = target.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            &raw const attributes,
            size_of_val(&attributes),
        )
    })?;
    Errno::result(result).map(drop)
}
