//! Tests of how the server's settings are merged and checked.

use tempfile::TempDir;

use super::*;

const SHARED_STORAGE: &str = "database = 'postgres://db'\nstore.url = 's3://b'";

/// Loads settings from a file in `folder`, from `variables`, and from the flag `--listen flag:1`.
fn load_in(folder: &TempDir, toml: &str, variables: &[(&str, &str)]) -> Result<ServerSettings, ConfigError> {
    let config = folder.path().join("server.toml");
    std::fs::write(&config, toml).unwrap();
    let flags = ServerFlags {
        runtime: RuntimeFlags { config: Some(config), runtime: None },
        listen: Some("flag:1".into()),
        ..ServerFlags::default()
    };
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into()));
    ServerSettings::from_sources(flags, Variables::new(variables))
}

fn load(toml: &str, variables: &[(&str, &str)]) -> ServerSettings {
    load_in(&TempDir::new().unwrap(), toml, variables).unwrap()
}

fn error_for(toml: &str, variables: &[(&str, &str)]) -> String {
    load_in(&TempDir::new().unwrap(), toml, variables).unwrap_err().0
}

#[test]
fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let file = "listen = 'file:1'\nadmin_listen = 'file:2'\nlimits.body = '1MiB'";
    let settings = load(file, &[("HEARTH_LISTEN", "env:1"), ("HEARTH_LIMITS__BODY", "2KiB")]);
    assert_eq!(settings.listen, "flag:1");
    assert_eq!(settings.routing.max_body, 2048);
    assert_eq!(settings.admin_listen, "file:2");
}

#[test]
fn only_a_path_in_the_file_is_relative_to_the_file() {
    let folder = TempDir::new().unwrap();
    let settings = load_in(&folder, "[tls]\ncert = 'c.pem'", &[("HEARTH_TLS__KEY", "k.pem")]).unwrap();
    assert_eq!(
        settings.tls,
        Some(CertificateSource::Files(TlsFiles { cert: folder.path().join("c.pem"), key: "k.pem".into() }))
    );
}

#[test]
fn the_domain_is_normalized() {
    assert_eq!(load("domain = 'Fn.Test.'", &[]).routing.domain, "fn.test");
}

#[test]
fn a_variable_holds_a_list_with_commas() {
    let settings = load("trusted_proxies = ['::1']", &[("HEARTH_TRUSTED_PROXIES", "10.0.0.0/8, 192.0.2.1")]);
    assert_eq!(format!("{:?}", settings.routing.trusted_proxies), "[10.0.0.0/8, 192.0.2.1/32]");
}

#[test]
fn a_variable_can_hold_a_number() {
    let settings =
        load("traces.endpoint = 'http://c'", &[("HEARTH_LIMITS__BACKLOG", "7"), ("HEARTH_TRACES__SAMPLE", "0.5")]);
    assert_eq!(settings.backlog, 7);
    assert_eq!(settings.traces.unwrap().sample, 0.5);
}

#[test]
fn a_variable_that_may_be_someone_elses_is_ignored() {
    assert_eq!(load("", &[("HEARTH_PORT", "x")]), load("", &[]));
}

#[test]
fn a_misspelt_variable_is_refused() {
    assert!(error_for("", &[("HEARTH_LIMITS__BDOY", "1MiB")]).contains("is not a setting"));
}

#[test]
fn a_variable_with_one_underscore_is_refused_with_the_right_name() {
    assert!(error_for("", &[("HEARTH_GATEWAY_ALLOW_PRIVATE", "x")]).contains("HEARTH_GATEWAY__ALLOW_PRIVATE"));
    assert!(error_for("", &[("HEARTH_LIMITS_BODY", "1MiB")]).contains("HEARTH_LIMITS__BODY"));
    assert!(error_for("", &[("HEARTH_GVISOR_BINARY", "x")]).contains("HEARTH_GVISOR__BINARY"));
}

#[test]
fn a_wrong_value_in_a_variable_names_the_variable() {
    assert!(error_for("", &[("HEARTH_STORE__URL", "http://b")]).contains("HEARTH_STORE__URL: `store.url` is s3://"));
}

#[test]
fn a_wrong_value_in_the_file_is_explained() {
    for (toml, cause) in [
        ("[gateway]\nallow_private = ['127.0.0.1']", "line 2: 127.0.0.1/32 is a loopback"),
        ("gateway.hosts = {'a.test' = 'b:1'}", "not a host and a port"),
        ("domain = '*.fn.test'", "line 1: `domain` is a bare host name"),
        ("trusted_proxies = ['lb']", "not an address or a range"),
    ] {
        let message = error_for(toml, &[]);
        assert!(message.contains(cause), "{toml}: {message}");
    }
}

#[test]
fn a_setting_without_the_one_that_it_needs_is_refused() {
    assert!(error_for("", &[("HEARTH_FIRECRACKER__MODULES", "m")]).contains("name that too"));
    assert!(error_for("tls.cert = 'c.pem'", &[]).contains("needs both"));
    assert!(error_for("cluster.name = 'a'", &[]).contains("needs both `database` and `store.url`"));
}

#[test]
fn a_server_is_in_a_cluster_only_with_a_shared_database_and_store() {
    assert!(load(SHARED_STORAGE, &[]).cluster.is_some());
    assert!(load("store.url = 's3://b'", &[]).cluster.is_none());
}

#[test]
fn an_error_never_repeats_the_password_in_a_url() {
    assert!(!error_for("gateway.upstream_proxy = 'socks5://me:hunter2@p'", &[]).contains("hunter2"));
    assert!(!error_for("database = 'mysql://me:password@db'", &[]).contains("password"));
}

#[test]
fn acme_uses_lets_encrypt_by_default() {
    let settings = load("[tls.acme]\nnames = ['API.fn.test.']", &[]);
    let Some(CertificateSource::Acme(acme)) = settings.tls else { panic!("{settings:?}") };
    assert_eq!(acme.names, ["api.fn.test"]);
    assert!(acme.directory.contains("letsencrypt.org"));
}

#[test]
fn acme_settings_that_cannot_work_are_refused() {
    for (toml, cause) in [
        ("[tls.acme]", "`tls.acme.names` lists"),
        ("tls.acme.names = ['*.fn.test']", "a wildcard needs a DNS challenge"),
        ("tls.acme.names = ['https://fn.test']", "a bare host name"),
        ("tls.acme = { names = ['fn.test'], directory = 'http://ca' }", "an https:// URL"),
        ("tls = { cert = 'a', key = 'a', acme.names = ['fn.test'] }", "and not both"),
        (&format!("{SHARED_STORAGE}\ntls.acme.names = ['fn.test']"), "a host that runs alone"),
    ] {
        let error = error_for(toml, &[]);
        assert!(error.contains(cause), "{error}");
    }
}
