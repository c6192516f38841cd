//! The host's settings for pip, npm and apt, for a build. A token in them becomes a credential of the gateway's.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_gateway::Secret;
use hearth_templates::apt::Mirror;
use hearth_templates::project::{BuildFile, read_text};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::json;

use crate::egress::Tokens;

const PIP_SETTINGS: [&str; 3] = ["index-url", "extra-index-url", "trusted-host"];
const NPMRC: &str = "/tmp/.hearth/npmrc";
const APT_CONF: &str = "/tmp/.hearth/apt.conf";
const APT_SETTINGS: &str = "Acquire::https::CAInfo \"/run/hearth/ca-bundle.pem\";\nAcquire::Languages \"none\";\n\
                            Dpkg::Use-Pty \"0\";\nDpkg::Options:: \"--force-unsafe-io\";\n";
/// Nothing asks a question, and no cache is left in the layer.
const VARIABLES: [(&str, &str); 11] = [
    ("APT_CONFIG", APT_CONF),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("PIP_NO_CACHE_DIR", "1"),
    ("PIP_PROGRESS_BAR", "off"),
    ("PIP_ROOT_USER_ACTION", "ignore"),
    ("npm_config_audit", "false"),
    ("npm_config_cache", "/tmp/.hearth/npm"),
    ("npm_config_fund", "false"),
    ("npm_config_update_notifier", "false"),
    ("npm_config_userconfig", NPMRC),
];

#[derive(Default)]
pub struct Indexes {
    pip: BTreeMap<String, String>,
    npmrc: String,
    /// As in `.netrc`, by host.
    logins: HashMap<String, (String, String)>,
    pub tokens: Tokens,
    pub warnings: Vec<String>,
}

/// The lines `KEY = VALUE` that are in no section, or in one of `sections`. An indented line goes on with the last.
fn read_ini(path: &Path, sections: &[&str]) -> Vec<(String, String)> {
    let (mut settings, mut is_wanted): (Vec<(String, String)>, _) = (Vec::new(), true);
    for line in read_text(path).unwrap_or_default().lines().filter(|line| !line.trim().starts_with(['#', ';'])) {
        match (line.trim().strip_prefix('['), line.split_once('='), settings.last_mut()) {
            (Some(section), ..) => is_wanted = sections.contains(&section.trim_end_matches(']')),
            _ if !is_wanted => {}
            (_, _, Some((_, value))) if line.starts_with([' ', '\t']) && !sections.is_empty() => {
                value.extend([" ", line.trim()])
            }
            (_, Some((key, value)), _) => settings.push((key.trim().into(), value.trim().trim_matches('"').into())),
            _ => {}
        }
    }
    settings
}

impl Indexes {
    /// Blocks.
    pub fn of_this_host() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mut indexes = Self::default();
        let home = std::env::home_dir().unwrap_or_default();
        let apt_logins =
            std::fs::read_dir("/etc/apt/auth.conf.d").into_iter().flatten().flatten().map(|entry| entry.path());
        apt_logins.chain(["/etc/apt/auth.conf".into(), home.join(".netrc")]).for_each(|file| indexes.read_netrc(&file));

        let config = variable("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
        let files = [
            "/etc/xdg/pip/pip.conf".into(),
            "/etc/pip.conf".into(),
            home.join(".pip/pip.conf"),
            config.join("pip/pip.conf"),
        ];
        let files = files.into_iter().chain(variable("PIP_CONFIG_FILE").map(PathBuf::from));
        let in_files: HashMap<_, _> = files
            .flat_map(|file| read_ini(&file, &["global", "install"]))
            .map(|(key, value)| (key.replace('_', "-"), value))
            .collect();
        for setting in PIP_SETTINGS {
            let name = format!("PIP_{}", setting.to_uppercase().replace('-', "_"));
            if let Some(list) = variable(&name).or_else(|| in_files.get(setting).cloned()) {
                let list: Vec<_> = list.split_whitespace().map(|url| indexes.without_account(url)).collect();
                indexes.pip.insert(name, list.join(" "));
            }
        }

        let either = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
        let in_file = read_ini(&either("npm_config_userconfig").map_or(home.join(".npmrc"), PathBuf::from), &[]);
        let expand = |value: String| match value
            .split_once("${")
            .and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
        {
            Some((before, (name, after))) => format!("{before}{}{after}", variable(name).unwrap_or_default()),
            None => value,
        };
        let settings = in_file.into_iter().chain(either("npm_config_registry").map(|url| ("registry".into(), url)));
        indexes.add_npm(&settings.map(|(key, value)| (key, expand(value))).collect());
        Mirror::configured().inspect(|mirror| drop(indexes.without_account(&mirror.uri)));
        indexes
    }

    fn read_netrc(&mut self, file: &Path) {
        let text = read_text(file).unwrap_or_default();
        for entry in text.split_whitespace().collect::<Vec<_>>().split(|word| *word == "machine").skip(1) {
            let field = |name| entry.windows(2).find(|pair| pair[0] == name).map(|pair| pair[1].to_owned());
            let host = entry.first().and_then(|place| place.trim_start_matches("https://").split(['/', ':']).next());
            self.logins.extend(host.map(String::from).zip(field("login").zip(field("password"))));
        }
    }

    fn add_npm(&mut self, settings: &BTreeMap<String, String>) {
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_empty()) {
            let Some((place, kind)) = key.strip_prefix("//").and_then(|rest| rest.rsplit_once(":")) else {
                if key == "registry" || key.starts_with('@') && key.ends_with(":registry") {
                    let url = self.without_account(value);
                    self.npmrc += &format!("{key}={url}\n");
                }
                continue;
            };
            let Ok(url) = Url::parse(&format!("https://{place}")) else { continue };
            let decoded =
                BASE64_STANDARD.decode(value).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
            let user = settings.get(&format!("//{place}:username")).map(|user| (&**user, &*decoded));
            match (kind, decoded.split_once(':'), user) {
                ("_authToken", ..) => self.add_token(&url, url.path(), None, value),
                ("_auth", Some((user, password)), _) | ("_password", _, Some((user, password))) => {
                    self.add_token(&url, url.path(), Some(user), password)
                }
                _ => {}
            }
        }
    }

    /// Its account becomes a credential for the whole host, as an index's files may lie under another path.
    fn without_account(&mut self, text: &str) -> String {
        let Some(mut url) = Url::parse(text).ok().filter(Url::has_host) else {
            return text.rsplit('@').next().unwrap_or_default().into();
        };
        let [user, password] = [url.username(), url.password().unwrap_or_default()]
            .map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
        match (&*user, &*password) {
            ("", "") if let Some((user, password)) = self.logins.get(url.host_str().unwrap_or_default()).cloned() => {
                self.add_token(&url, "/", Some(&user), &password)
            }
            ("", "") => {}
            // The token stands in the user's place.
            (token, "") => {
                self.add_rule(&url, json!({"value": "Basic {secret}"}), &BASE64_STANDARD.encode(format!("{token}:")))
            }
            (user, password) => self.add_token(&url, "/", Some(user), password),
        }
        let _ = (url.set_username(""), url.set_password(None));
        url.into()
    }

    fn add_token(&mut self, url: &Url, prefix: &str, user: Option<&str>, secret: &str) {
        let mut rule = user.map_or(json!({"value": "Bearer {secret}"}), |user| json!({"basic_user": user}));
        rule["path_prefix"] = Some(prefix).filter(|prefix| *prefix != "/").into();
        self.add_rule(url, rule, secret);
    }

    /// A build may read the index, and not publish to it.
    fn add_rule(&mut self, url: &Url, mut rule: serde_json::Value, secret: &str) {
        let (host, name) =
            (url.host_str().unwrap_or_default(), format!("the host's token {}", self.tokens.secrets.len() + 1));
        (rule["host"], rule["port"], rule["secret"]) =
            (host.into(), url.port_or_known_default().into(), name.clone().into());
        rule["methods"] = json!(["GET", "HEAD"]);
        match serde_json::from_value(rule).ok().filter(|_| url.scheme() == "https") {
            Some(credential) => {
                self.tokens.rules.credentials.push(credential);
                self.tokens.secrets.insert(
                    name,
                    Arc::new(Secret { value: secret.into(), hosts: Default::default(), is_hidden: true }),
                );
            }
            None => {
                self.warnings.push(format!("the host's token for {host} is not sent, as that needs an https:// URL"))
            }
        }
    }

    pub fn variables(&self) -> impl Iterator<Item = (String, String)> + use<> {
        VARIABLES.into_iter().map(|(name, value)| (name.into(), value.into())).chain(self.pip.clone())
    }

    pub fn files(&self) -> [BuildFile; 2] {
        [(NPMRC, &*self.npmrc), (APT_CONF, APT_SETTINGS)].map(|(path, text)| BuildFile::text(path.into(), text.into()))
    }
}
