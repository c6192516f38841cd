//! The data dir: where it is, what is in it, and the lock that gives it to one server.

use std::fs::{
    DirBuilder, File, TryLockError, {self},
};
use std::io::{
    Write, {self},
};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

pub const NODE_ID: &str = "node-id";
/// The server deletes in these, so they must be its own.
const FOLDERS: [&str; 5] = ["cache", "layers", "logs", "sandboxes", "store"];

#[derive(Debug, Clone)]
pub struct DataDir(pub PathBuf);

/// Held for as long as the server runs. The kernel releases it if the server dies.
pub struct Claim {
    pub node: String,
    _lock: File,
}

/// A short path to a socket in a folder whose own path may pass a socket's limit of 107 bytes.
pub struct SocketPath {
    pub path: PathBuf,
    _folder: File,
}

impl DataDir {
    pub fn locate(given: Option<PathBuf>) -> anyhow::Result<Self> {
        let path = match given
            .or_else(|| std::env::var_os("HEARTH_DATA_DIR").filter(|path| !path.is_empty()).map(Into::into))
        {
            Some(path) => path,
            None if rustix::process::geteuid().is_root() => "/var/lib/hearth".into(),
            None => home("HEARTH_DATA_DIR")?.join(".local/share/hearth"),
        };
        Ok(Self(std::path::absolute(path).context("cannot find the data dir")?))
    }

    pub fn api_key(&self) -> PathBuf {
        self.0.join("api-key")
    }

    pub fn master_key(&self) -> PathBuf {
        self.0.join("master-key")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("hearth.db")
    }

    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    pub fn runtime(&self) -> PathBuf {
        self.0.join("runtime.json")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.0.join("sandboxes")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// It exists once the host has joined a cluster.
    pub fn membership(&self) -> PathBuf {
        self.0.join("cluster")
    }

    /// Tells this folder, until the machine goes down, from any copy of it.
    pub fn place(&self) -> io::Result<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let folder = fs::metadata(&self.0)?;
        Ok(format!("{}:{}:{}", boot.trim(), folder.dev(), folder.ino()))
    }

    /// The collector deletes nothing while a backup holds this file's lock.
    pub fn collector_lock(&self) -> io::Result<File> {
        File::open(self.store())
    }

    pub fn control_socket(&self) -> io::Result<SocketPath> {
        let folder = File::open(&self.0)?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/control.sock", folder.as_raw_fd()).into(), _folder: folder })
    }

    pub fn claim(&mut self) -> anyhow::Result<Claim> {
        let cannot_use = format!("cannot use {} as the data dir; choose another with --data-dir", self.0.display());
        make_private_folder(&self.0).context(cannot_use.clone())?;
        // Sandboxes are recognised by this path after a crash, so it must be spelt the same way each time.
        self.0 = self.0.canonicalize()?;
        if self.0.to_str().is_none() {
            bail!("{cannot_use}: its path is not UTF-8");
        }
        let lock = File::open(&self.0).context(cannot_use.clone())?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another server is already using the data dir {}; deploy to it with `hearth deploy`, stop it, or choose another --data-dir",
                self.0.display()
            ),
            outcome => outcome.context(cannot_use.clone())?,
        }
        if !self.0.join(NODE_ID).exists()
            && let Some(name) = FOLDERS.iter().find(|name| self.0.join(name).exists())
        {
            bail!(
                "{cannot_use}: it has no `{NODE_ID}`, so its `{name}` is not Hearth's. If it is, restore that file; it holds the one `id` of the database's table `nodes`"
            );
        }
        let node =
            read_or_create(&self.0.join(NODE_ID), || hearth_model::new_id("node")).context(cannot_use.clone())?;
        FOLDERS.iter().try_for_each(|name| make_private_folder(&self.0.join(name))).context(cannot_use)?;
        Ok(Claim { node, _lock: lock })
    }
}

pub fn is_data_dir(folder: &Path) -> bool {
    folder.join(NODE_ID).exists() && DataDir(folder.into()).api_key().exists()
}

pub fn home(or_set: &str) -> anyhow::Result<PathBuf> {
    std::env::home_dir().with_context(|| format!("this account has no home folder; set {or_set}"))
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes `path` an empty folder.
pub fn renew_folder(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => make_private_folder(path),
    }
}

/// A one-line file with mode 0600, which no crash leaves half written.
pub fn read_or_create(path: &Path, make: impl FnOnce() -> String) -> io::Result<String> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        outcome => return outcome.map(|line| line.trim_start_matches('\u{feff}').trim().into()),
    }
    let line = make();
    write_line(path, &line).map(|()| line)
}

pub fn write_line(path: &Path, line: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(staged, "{line}")?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    File::open(folder)?.sync_all()
}
