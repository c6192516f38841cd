//! Finds and creates the Unix accounts that programs run as.
//!
//! `/etc/passwd` and `/etc/group` are read directly, because a static program cannot load NSS modules.

use std::fs::{self, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, lchown};
use std::path::Path;

use crate::error::{Context, UnknownUser};

pub const PASSWD_FILE: &str = "/etc/passwd";
pub const GROUP_FILE: &str = "/etc/group";
const MAX_GROUPS: usize = 1024;

/// A user, with the group that its programs run in.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: String,
}

impl Account {
    /// Finds the account for `user`, and creates its home folder if that is missing. A built-in user that `/etc/passwd`
    /// lacks is added to that file.
    ///
    /// As in an image's `USER`, `user` is a name or a number, and a group may follow after a colon.
    pub fn prepare(user: &str) -> io::Result<Self> {
        let (name, group) = user.split_once(':').unwrap_or((user, ""));
        let mut account = match Self::find(name) {
            Some(account) => account,
            None => Self::for_unlisted_user(name)?,
        };

        if !group.is_empty() {
            account.gid = find_group(group).ok_or_else(|| not_in_template("group", group))?;
        }

        let home = Path::new(&account.home);
        if !home.exists() {
            account.take_ownership(home)?;
        }
        Ok(account)
    }

    /// Looks a name or a uid up in `/etc/passwd`.
    fn find(user: &str) -> Option<Self> {
        read_table(PASSWD_FILE).lines().find_map(|line| {
            let fields: Vec<&str> = line.split(':').collect();
            let [name, _password, uid, gid, _comment, home, ..] = fields[..] else { return None };
            if name != user && uid != user {
                return None;
            }
            Some(Self { name: name.into(), uid: parse_id(uid)?, gid: parse_id(gid)?, home: home.into() })
        })
    }

    /// Returns the account of a user that `/etc/passwd` lacks. The three built-in users are added to the file, and a
    /// number needs no entry.
    fn for_unlisted_user(name: &str) -> io::Result<Self> {
        match name {
            "sandbox" => Self::add(name, 1000, "/home/sandbox"),
            "user" => Self::add(name, 1001, "/home/user"),
            "root" => Self::add(name, 0, "/root"),
            _ => match parse_id(name) {
                Some(uid) => Ok(Self { name: name.into(), uid, gid: 0, home: "/".into() }),
                None => Err(not_in_template("user", name)),
            },
        }
    }

    /// Adds a user and a group that both have this name and this id.
    fn add(name: &str, id: u32, home: &str) -> io::Result<Self> {
        // With `x` as the password, `su` would look for the user in `/etc/shadow`, and refuse it.
        append(PASSWD_FILE, &format!("{name}:*:{id}:{id}::{home}:/bin/sh\n"))?;
        append(GROUP_FILE, &format!("{name}:x:{id}:\n"))?;
        Ok(Self { name: name.into(), uid: id, gid: id, home: home.into() })
    }

    /// Returns the groups that list this account as a member.
    pub fn other_groups(&self) -> Vec<u32> {
        let table = read_table(GROUP_FILE);
        let gids = table.lines().filter_map(|line| {
            let [_name, _password, gid, members] = line.split(':').collect::<Vec<_>>()[..] else { return None };
            parse_id(gid).filter(|_| members.split(',').any(|member| member == self.name))
        });
        gids.take(MAX_GROUPS).collect()
    }

    /// Creates `folder`, and makes this account the owner of the folder and of everything in it.
    ///
    /// Changing a file's owner copies the file to the overlay's upper layer. A folder that the host has already given
    /// to this account is therefore left alone. Nothing changes owner if this account is root.
    pub fn take_ownership(&self, folder: &Path) -> io::Result<()> {
        let step = format!("give {} to `{}`", folder.display(), self.name);
        fs::create_dir_all(folder).context(&step)?;
        if self.uid == 0 || fs::metadata(folder)?.uid() == self.uid {
            return Ok(());
        }

        let mut pending = vec![folder.to_path_buf()];
        while let Some(path) = pending.pop() {
            match lchown(&path, Some(self.uid), Some(self.gid)) {
                Err(error) if error.kind() == io::ErrorKind::StorageFull => {
                    return Err(io::Error::other("the code does not fit on the sandbox's disk; raise `disk`"));
                }
                outcome => outcome.context(&step)?,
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

/// The owner of a file.
#[derive(Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    /// Looks up `USER` or `USER:GROUP`, as a Dockerfile's `--chown` gives them. A lone number is also the group's.
    pub fn find(owner: &str) -> io::Result<Self> {
        let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
        let missing =
            |kind, name| io::Error::other(format!("there is no {kind} `{name}`; an earlier step must add it"));
        let (uid, own_gid) = match parse_id(user) {
            Some(id) => (id, id),
            None => {
                Account::find(user).map(|account| (account.uid, account.gid)).ok_or_else(|| missing("user", user))?
            }
        };
        let gid = if group.is_empty() { own_gid } else { find_group(group).ok_or_else(|| missing("group", group))? };
        Ok(Self { uid, gid })
    }
}

/// Returns the text of `/etc/passwd` or `/etc/group`. A file that cannot be read counts as empty.
pub fn read_table(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Returns the gid for a group's number or name.
fn find_group(group: &str) -> Option<u32> {
    if let Some(gid) = parse_id(group) {
        return Some(gid);
    }
    read_table(GROUP_FILE).lines().find_map(|line| {
        let after_name = line.strip_prefix(group)?.strip_prefix(':')?;
        // The password comes first, and then the gid.
        parse_id(after_name.split(':').nth(1)?)
    })
}

/// Parses a uid or a gid. The largest number is refused, because the kernel takes it to mean "leave unchanged".
fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

fn not_in_template(user_or_group: &str, name: &str) -> io::Error {
    io::Error::other(UnknownUser(format!("the template has no {user_or_group} `{name}`; create it, or name another")))
}

fn append(path: &str, line: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().append(true).create(true).open(path).context(&format!("open {path}"))?;
    file.write_all(line.as_bytes())
}
