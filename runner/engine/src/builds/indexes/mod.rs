//! Gives a build the package indexes that pip, npm, Go, conda and apt use on this host.
//!
//! The build's sandbox gets the indexes' URLs, but never their tokens. Each token becomes a credential, which the
//! gateway adds to the build's requests.

mod files;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_gateway::Secret;
use hearth_templates::apt::Mirror;
use hearth_templates::built_layer::YARN_SETTINGS;
use hearth_templates::project::BuildFile;
use percent_encoding::percent_decode_str;
use reqwest::Url;
use serde_json::{Value, json};

use self::files::Login;
use crate::egress::Tokens;
use crate::error::Result;

/// The settings of pip that a build gets from the host.
const PIP_SETTINGS: [&str; 3] = ["index-url", "extra-index-url", "trusted-host"];
/// conda's own variable for a mirror of its channels, from which builds install Python and Node.
const CONDA_MIRROR: &str = "CONDA_CHANNEL_ALIAS";
const GO_MIRRORS: &str = "GOPROXY";
const NPMRC_PATH: &str = "/tmp/.hearth/npmrc";
const APT_CONF_PATH: &str = "/tmp/.hearth/apt.conf";
const APT_CONF: &str = "Acquire::https::CAInfo \"/run/hearth/ca-bundle.pem\";\nAcquire::Languages \"none\";\n\
                        Dpkg::Use-Pty \"0\";\nDpkg::Options:: \"--force-unsafe-io\";\n";
/// With these variables, no installer asks a question or leaves a cache in the layer.
const INSTALLER_VARIABLES: [(&str, &str); 11] = [
    ("APT_CONFIG", APT_CONF_PATH),
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("PIP_DISABLE_PIP_VERSION_CHECK", "1"),
    ("PIP_NO_CACHE_DIR", "1"),
    ("PIP_PROGRESS_BAR", "off"),
    ("PIP_ROOT_USER_ACTION", "ignore"),
    ("npm_config_audit", "false"),
    ("npm_config_cache", "/tmp/.hearth/npm"),
    ("npm_config_fund", "false"),
    ("npm_config_update_notifier", "false"),
    ("npm_config_userconfig", NPMRC_PATH),
];

/// The package indexes of a build. The default value leaves every installer on its public index.
#[derive(Default)]
pub struct Indexes {
    /// The variables that name the indexes of pip, Go and conda.
    index_variables: BTreeMap<String, String>,
    npmrc: String,
    /// The same registries, for Yarn 2 and later. This is null if the host names none.
    yarn_settings: Value,
    /// The logins from the host's `.netrc` and apt's `auth.conf`, by host name.
    logins: HashMap<String, Login>,
    pub tokens: Tokens,
    pub warnings: Vec<String>,
}

impl Indexes {
    /// Reads this host's settings. It fails if a file of pip's or npm's cannot be understood, because the build would
    /// otherwise install from the public index by mistake. This function blocks.
    pub fn of_this_host() -> Result<Self> {
        let home = std::env::home_dir().unwrap_or_default();
        let mut indexes = Self::default();
        for file in login_files(&home) {
            indexes.logins.extend(files::read_netrc(&file));
        }
        indexes.add_pip(&pip_settings(&home)?);
        indexes.add_npm(&npm_settings(&home)?);
        if let Some(url) = variable(CONDA_MIRROR) {
            let url = indexes.take_login(&url);
            if url.contains("/t/") {
                // The gateway cannot add a token to a path, and the sandbox must not get it.
                indexes.warnings.push(format!("{CONDA_MIRROR} is not used; give its token as USER:PASSWORD@ instead"));
            } else {
                indexes.index_variables.insert(CONDA_MIRROR.into(), url);
            }
        }
        if let Some(list) = variable(GO_MIRRORS) {
            let urls: Vec<_> = list.split([',', '|']).map(|url| indexes.take_login(url)).collect();
            indexes.index_variables.insert(GO_MIRRORS.into(), urls.join(","));
        }
        // The template's own sources name apt's mirror, so only the mirror's token is needed.
        if let Some(mirror) = Mirror::configured() {
            indexes.take_login(&mirror.uri);
        }
        Ok(indexes)
    }

    /// Returns the variables that every step of the build gets.
    pub fn variables(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let fixed = INSTALLER_VARIABLES.into_iter().map(|(name, value)| (name.into(), value.into()));
        fixed.chain(self.index_variables.clone())
    }

    /// Returns the variables that a Dockerfile's steps get. They only name the indexes, and leave the rest to its author.
    pub fn variables_for_dockerfile(&self) -> impl Iterator<Item = (String, String)> + use<> {
        let fixed = [("APT_CONFIG", APT_CONF_PATH), ("npm_config_globalconfig", NPMRC_PATH)];
        fixed.into_iter().map(|(name, value)| (name.into(), value.into())).chain(self.index_variables.clone())
    }

    /// Returns the files that have to be in the sandbox before the first step.
    pub fn files(&self) -> [BuildFile; 2] {
        [BuildFile::text(NPMRC_PATH.into(), self.npmrc.clone()), BuildFile::text(APT_CONF_PATH.into(), APT_CONF.into())]
    }

    /// Returns the file from which Yarn 2 and later learn the host's registries. The project's own settings override it.
    pub fn yarn_file(&self) -> Option<BuildFile> {
        // JSON is also YAML.
        let settings = self.yarn_settings.as_object()?;
        Some(BuildFile::text(format!("/{YARN_SETTINGS}"), json!(settings).to_string()))
    }

    fn add_pip(&mut self, settings: &HashMap<String, String>) {
        for setting in PIP_SETTINGS {
            if let Some(list) = settings.get(setting) {
                let urls: Vec<_> = list.split_whitespace().map(|url| self.take_login(url)).collect();
                self.index_variables.insert(pip_variable(setting), urls.join(" "));
            }
        }
    }

    /// Takes over npm's registries and tokens. Its settings name registries as `registry` and `@SCOPE:registry`, and
    /// their tokens as `//HOST/PATH:FIELD`.
    fn add_npm(&mut self, settings: &BTreeMap<String, String>) {
        for (key, value) in settings.iter().filter(|(_, value)| !value.is_empty()) {
            if key == "registry" || (key.starts_with('@') && key.ends_with(":registry")) {
                let url = self.take_login(value);
                self.npmrc += &format!("{key}={url}\n");
                let server = json!(url.trim_end_matches('/'));
                match key.strip_prefix('@').and_then(|rest| rest.strip_suffix(":registry")) {
                    Some(scope) => self.yarn_settings["npmScopes"][scope]["npmRegistryServer"] = server,
                    None => self.yarn_settings["npmRegistryServer"] = server,
                }
            } else if let Some((registry, field)) = key.strip_prefix("//").and_then(|rest| rest.rsplit_once(':')) {
                self.add_npm_token(registry, field, value, settings.get(&format!("//{registry}:username")));
            }
        }
    }

    /// Turns one `//REGISTRY:FIELD` setting into a credential. A field that holds no token or password is ignored.
    fn add_npm_token(&mut self, registry: &str, field: &str, value: &str, username: Option<&String>) {
        let Ok(url) = Url::parse(&format!("https://{registry}")) else { return };
        let decoded =
            BASE64_STANDARD.decode(value).ok().and_then(|bytes| String::from_utf8(bytes).ok()).unwrap_or_default();
        match field {
            "_authToken" => self.add_credential(&url, url.path(), json!({"value": "Bearer {secret}"}), value),
            "_auth" if let Some((user, password)) = decoded.split_once(':') => {
                self.add_login(&url, url.path(), user, password)
            }
            "_password" if let Some(user) = username => self.add_login(&url, url.path(), user, &decoded),
            _ => {}
        }
    }

    /// Returns the URL without its user and password. Those, or else the host's login, become a credential. It covers
    /// the whole host, because an index's files may be under another path than the index.
    fn take_login(&mut self, text: &str) -> String {
        let Some(mut url) = Url::parse(text).ok().filter(Url::has_host) else {
            // This is a bare host name or a malformed URL. A password in it still must not reach the sandbox.
            return text.rsplit('@').next().unwrap_or_default().into();
        };
        let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
        let user = decode(url.username());
        let password = decode(url.password().unwrap_or_default());
        if !password.is_empty() {
            self.add_login(&url, "/", &user, &password);
        } else if !user.is_empty() {
            // A user without a password is a token.
            let token = BASE64_STANDARD.encode(format!("{user}:"));
            self.add_credential(&url, "/", json!({"value": "Basic {secret}"}), &token);
        } else if let Some(login) = self.logins.get(url.host_str().unwrap_or_default()).cloned() {
            self.add_login(&url, "/", &login.user, &login.password);
        }
        let _ = url.set_username("");
        let _ = url.set_password(None);
        url.into()
    }

    fn add_login(&mut self, url: &Url, path_prefix: &str, user: &str, password: &str) {
        self.add_credential(url, path_prefix, json!({"basic_user": user}), password);
    }

    /// Has the gateway send `secret` to the host of `url`. `rule` is the part of a `[[credential]]` that says in what
    /// form. For a URL that is not HTTPS, this only adds a warning.
    fn add_credential(&mut self, url: &Url, path_prefix: &str, mut rule: Value, secret: &str) {
        let host = url.host_str().unwrap_or_default();
        let secret_name = format!("the host's token {}", self.tokens.secrets.len() + 1);
        rule["host"] = host.into();
        rule["port"] = url.port_or_known_default().into();
        rule["secret"] = secret_name.clone().into();
        // A build may read from the index, but not publish to it.
        rule["methods"] = json!(["GET", "HEAD"]);
        if path_prefix != "/" {
            rule["path_prefix"] = path_prefix.into();
        }

        match serde_json::from_value(rule) {
            Ok(credential) if url.scheme() == "https" => {
                let secret = Secret { value: secret.into(), hosts: Default::default(), is_hidden: true };
                self.tokens.rules.credentials.push(credential);
                self.tokens.secrets.insert(secret_name, Arc::new(secret));
            }
            _ => self.warnings.push(format!("the host's token for {host} is not sent, as that needs an https:// URL")),
        }
    }
}

/// Returns a variable of the server's environment, unless it is empty.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Turns `index-url` into `PIP_INDEX_URL`.
fn pip_variable(setting: &str) -> String {
    format!("PIP_{}", setting.to_uppercase().replace('-', "_"))
}

/// Returns the files that hold logins in the format of `.netrc`. A later file overrides an earlier one.
fn login_files(home: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    if let Ok(entries) = std::fs::read_dir("/etc/apt/auth.conf.d") {
        files.extend(entries.flatten().map(|entry| entry.path()));
    }
    files.extend(["/etc/apt/auth.conf".into(), home.join(".netrc")]);
    files
}

/// Returns the settings that `pip install` would have on this host.
fn pip_settings(home: &Path) -> Result<HashMap<String, String>> {
    let config_home = variable("XDG_CONFIG_HOME").map_or(home.join(".config"), PathBuf::from);
    let mut paths = vec![
        "/etc/xdg/pip/pip.conf".into(),
        "/etc/pip.conf".into(),
        home.join(".pip/pip.conf"),
        config_home.join("pip/pip.conf"),
    ];
    paths.extend(variable("PIP_CONFIG_FILE").map(PathBuf::from));

    let mut settings = files::read_pip_files(&paths)?;
    for setting in PIP_SETTINGS {
        if let Some(value) = variable(&pip_variable(setting)) {
            settings.insert(setting.into(), value);
        }
    }
    Ok(settings)
}

/// Returns the settings that npm would have on this host.
fn npm_settings(home: &Path) -> Result<BTreeMap<String, String>> {
    let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_uppercase()));
    let path = in_either_case("npm_config_userconfig").map_or(home.join(".npmrc"), PathBuf::from);
    let mut settings = files::read_npmrc(&path)?;
    if let Some(url) = in_either_case("npm_config_registry") {
        settings.insert("registry".into(), url);
    }
    Ok(settings.into_iter().map(|(key, value)| (key, expand_variable(value))).collect())
}

/// Replaces the first `${NAME}` with that variable's value, as tokens in `.npmrc` are often written so.
fn expand_variable(value: String) -> String {
    if let Some((before, rest)) = value.split_once("${")
        && let Some((name, after)) = rest.split_once('}')
    {
        return format!("{before}{}{after}", variable(name).unwrap_or_default());
    }
    value
}
