//! The data dir: where it is, what it holds, and the lock that gives it to one server. `docs/server.md` lists its
//! files.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

/// The file that holds this host's id.
pub const NODE_ID: &str = "node-id";
/// The server deletes files in these folders, so it must be sure that they are its own.
const OWN_FOLDERS: [&str; 5] = ["cache", "layers", "logs", "sandboxes", "store"];

#[derive(Debug, Clone)]
pub struct DataDir(pub PathBuf);

/// A server's exclusive hold on its data dir. If the server dies, the kernel releases it.
pub struct Claim {
    /// This host's id.
    pub node: String,
    _lock: File,
}

/// A path to a socket in the data dir that is valid for as long as this value lives. It goes through `/proc/self/fd`,
/// because the data dir's own path may be longer than the 107 bytes that a socket's address can have.
pub struct SocketPath {
    pub path: PathBuf,
    _folder: File,
}

impl DataDir {
    /// Returns the data dir that `--data-dir` or `HEARTH_DATA_DIR` names, or else this account's default.
    pub fn locate(from_flag: Option<PathBuf>) -> anyhow::Result<Self> {
        let from_variable = std::env::var_os("HEARTH_DATA_DIR").filter(|path| !path.is_empty()).map(PathBuf::from);
        let path = match from_flag.or(from_variable) {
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

    /// Returns the folder whose files hold disk space back for the day when the disk is full.
    pub fn reserve(&self) -> PathBuf {
        self.cache().join("reserve")
    }

    /// Returns the folder for the accounts and certificates of ACME.
    pub fn acme(&self) -> PathBuf {
        self.0.join("acme")
    }

    pub fn layers(&self) -> PathBuf {
        self.0.join("layers")
    }

    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// Returns the file that records which runtime the data dir uses.
    pub fn runtime(&self) -> PathBuf {
        self.0.join("runtime.json")
    }

    pub fn sandboxes(&self) -> PathBuf {
        self.0.join("sandboxes")
    }

    pub fn store(&self) -> PathBuf {
        self.0.join("store")
    }

    /// Returns the file that exists once this host has joined a cluster.
    pub fn membership(&self) -> PathBuf {
        self.0.join("cluster")
    }

    /// Returns a string that tells this folder from any copy of it. It stays the same until the machine reboots.
    pub fn place(&self) -> io::Result<String> {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
        let folder = fs::metadata(&self.0)?;
        Ok(format!("{}:{}:{}", boot.trim(), folder.dev(), folder.ino()))
    }

    /// Opens the file whose lock a backup holds, to keep the garbage collector from deleting anything meanwhile.
    pub fn collector_lock(&self) -> io::Result<File> {
        File::open(self.store())
    }

    pub fn control_socket(&self) -> io::Result<SocketPath> {
        self.socket("control.sock")
    }

    /// Returns the socket through which the gateway sends the requests for `hearth.internal` to the front door.
    pub fn internal_socket(&self) -> io::Result<SocketPath> {
        self.socket("internal.sock")
    }

    fn socket(&self, name: &str) -> io::Result<SocketPath> {
        let folder = File::open(&self.0)?;
        Ok(SocketPath { path: format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into(), _folder: folder })
    }

    /// Locks the data dir for this process. If it is new, it is created with its folders and this host's id. This also
    /// changes `self` to the canonical path.
    pub fn claim(&mut self) -> anyhow::Result<Claim> {
        let cannot_use = format!("cannot use {} as the data dir; choose another with --data-dir", self.0.display());
        make_private_folder(&self.0).context(cannot_use.clone())?;
        // After a crash, sandboxes are recognised by this path, so it must be spelt the same way each time.
        self.0 = self.0.canonicalize()?;
        if self.0.to_str().is_none() {
            bail!("{cannot_use}: its path is not UTF-8");
        }

        let lock = File::open(&self.0).context(cannot_use.clone())?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "another server is already using the data dir {}; deploy to it with `hearth deploy`, stop it, or choose \
                 another --data-dir",
                self.0.display()
            ),
            outcome => outcome.context(cannot_use.clone())?,
        }

        let node_file = self.0.join(NODE_ID);
        if !node_file.exists()
            && let Some(name) = OWN_FOLDERS.iter().find(|name| self.0.join(name).exists())
        {
            bail!(
                "{cannot_use}: it has no `{NODE_ID}`, so its `{name}` is not Hearth's. If it is, restore that file; it \
                 holds the one `id` of the database's table `nodes`"
            );
        }
        let node = read_or_create(&node_file, || hearth_model::new_id("node")).context(cannot_use.clone())?;
        for name in OWN_FOLDERS {
            make_private_folder(&self.0.join(name)).context(cannot_use.clone())?;
        }
        Ok(Claim { node, _lock: lock })
    }
}

/// Returns whether a server has ever started on `folder`.
pub fn is_data_dir(folder: &Path) -> bool {
    folder.join(NODE_ID).exists() && DataDir(folder.into()).api_key().exists()
}

/// Returns this account's home folder. If there is none, the error tells the user to set `variable` instead.
pub fn home(variable: &str) -> anyhow::Result<PathBuf> {
    std::env::home_dir().with_context(|| format!("this account has no home folder; set {variable}"))
}

/// Creates a folder and its missing parents, so that only this account can enter them. A folder that exists keeps its
/// mode.
pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Makes `path` an empty folder, whatever it held.
pub fn renew_folder(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => make_private_folder(path),
    }
}

/// Returns the one line in a file. If there is no such file, it is created with the line that `make` returns.
pub fn read_or_create(path: &Path, make: impl FnOnce() -> String) -> io::Result<String> {
    match fs::read(path) {
        // An operator may have put the file back with an editor that adds a byte order mark.
        Ok(bytes) => match encoding_rs::UTF_8.decode(&bytes) {
            // The third part says whether any byte was malformed.
            (text, _, false) => Ok(text.trim().into()),
            (_, _, true) => Err(io::Error::new(io::ErrorKind::InvalidData, format!("{} is not UTF-8", path.display()))),
        },
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let line = make();
            write_line(path, &line)?;
            Ok(line)
        }
        Err(error) => Err(error),
    }
}

/// Replaces a file with one line, which only this account can read. A crash leaves either the old file or the new one.
pub fn write_line(path: &Path, line: &str) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(staged, "{line}")?;
    staged.as_file().sync_all()?;
    staged.persist(path)?;
    // Otherwise a power cut could undo the rename.
    File::open(folder)?.sync_all()
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    fn read_line(content: &[u8]) -> io::Result<String> {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("key"), content).unwrap();
        read_or_create(&folder.path().join("key"), || "new".into())
    }

    #[test]
    fn a_key_that_notepad_has_saved_is_read() {
        assert_eq!(read_line(b"\xef\xbb\xbfkey\r\n").unwrap(), "key");
    }

    #[test]
    fn a_damaged_key_is_an_error_rather_than_replaced() {
        assert_eq!(read_line(b"k\xffy").unwrap_err().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_folder_with_someone_elses_cache_is_refused() {
        let folder = TempDir::new().unwrap();
        fs::create_dir(folder.path().join("cache")).unwrap();
        let error = DataDir(folder.path().into()).claim().err().unwrap();
        assert!(error.to_string().contains("is not Hearth's"), "{error}");
    }
}
