//! The accounts that programs run as. `/etc/passwd` is read directly: a static program cannot load NSS modules.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::Step;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

/// To the kernel, the largest number means "unchanged".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl Account {
    /// Finds the account and makes its home. `sandbox`, `user` and `root` are added to a root that lacks them. As in an
    /// image's `USER`, a number will do, and a group may follow a colon.
    pub fn prepare(user: &str) -> io::Result<Self> {
        let table = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
        let (name, group) = user.split_once(':').unwrap_or((user, ""));
        let mut account = match (Self::find(&table("/etc/passwd"), name), name) {
            (Some(account), _) => account,
            (None, "sandbox") => Self::add(name, 1000, "/home/sandbox")?,
            (None, "user") => Self::add(name, 1001, "/home/user")?,
            (None, "root") => Self::add(name, 0, "/root")?,
            (None, _) if let Some(uid) = id(name) => Self { name: name.into(), uid, gid: 0, home: "/".into() },
            (None, _) => return Err(io::Error::other(format!("the template has no user `{name}`; change `user`"))),
        };
        if !group.is_empty() {
            let by_name = |line: &str| id(line.strip_prefix(group)?.strip_prefix(':')?.split(':').nth(1)?);
            let gid = id(group).or_else(|| table("/etc/group").lines().find_map(by_name));
            account.gid =
                gid.ok_or_else(|| io::Error::other(format!("the template has no group `{group}`; change `user`")))?;
        }
        if !Path::new(&account.home).exists() {
            account.claim(Path::new(&account.home))?;
        }
        Ok(account)
    }

    fn find(passwd: &str, name: &str) -> Option<Self> {
        passwd.lines().find_map(|line| match line.split(':').collect::<Vec<_>>()[..] {
            [found, _, uid, gid, _, home, ..] if found == name || uid == name => {
                Some(Self { name: found.into(), uid: id(uid)?, gid: id(gid)?, home: home.into() })
            }
            _ => None,
        })
    }

    fn add(name: &str, id: u32, home: &str) -> io::Result<Self> {
        let lines = [
            ("/etc/passwd", format!("{name}:x:{id}:{id}::{home}:/bin/sh\n")),
            ("/etc/group", format!("{name}:x:{id}:\n")),
        ];
        for (path, line) in lines {
            let mut file = OpenOptions::new().append(true).create(true).open(path).step(&format!("open {path}"))?;
            file.write_all(line.as_bytes())?;
        }
        Ok(Self { name: name.into(), uid: id, gid: id, home: home.into() })
    }

    /// Makes `folder`, and gives it and all in it to this account. That copies its files to the upper layer, so a
    /// folder that the host has already given away is left alone.
    pub fn claim(&self, folder: &Path) -> io::Result<()> {
        let what = format!("give {} to `{}`", folder.display(), self.name);
        fs::create_dir_all(folder).step(&what)?;
        if self.uid == 0 || fs::metadata(folder)?.uid() == self.uid {
            return Ok(());
        }
        let mut pending = vec![folder.to_path_buf()];
        while let Some(path) = pending.pop() {
            match lchown(&path, Some(self.uid), Some(self.gid)) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    return Err(io::Error::other("the code does not fit on the sandbox's disk; raise `disk`"));
                }
                outcome => outcome.step(&what)?,
            }
            if fs::symlink_metadata(&path)?.is_dir() {
                for entry in fs::read_dir(&path)? {
                    pending.push(entry?.path());
                }
            }
        }
        Ok(())
    }
}
