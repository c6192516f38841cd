//! Checks that the host's settings are read as pip and npm read them, and that no token reaches a sandbox.

use std::fs;

use tempfile::TempDir;

use super::*;

fn read_pip(contents: &[&str]) -> Result<HashMap<String, String>> {
    let folder = TempDir::new().unwrap();
    let mut paths = Vec::new();
    for (number, content) in contents.iter().enumerate() {
        let path = folder.path().join(format!("pip-{number}.conf"));
        fs::write(&path, content).unwrap();
        paths.push(path);
    }
    files::read_pip_files(&paths)
}

fn index_url(content: &str) -> String {
    read_pip(&[content]).unwrap()["index-url"].clone()
}

fn with_npmrc(content: &str) -> Indexes {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("npmrc"), content).unwrap();
    let mut indexes = Indexes::default();
    indexes.add_npm(&files::read_npmrc(&folder.path().join("npmrc")).unwrap());
    indexes
}

fn secrets(indexes: &Indexes) -> Vec<&str> {
    indexes.tokens.secrets.values().map(|secret| &*secret.value).collect()
}

#[test]
fn a_colon_separates_a_pip_setting_from_its_value() {
    assert_eq!(index_url("[global]\nindex-url: https://index.test/simple"), "https://index.test/simple");
}

#[test]
fn evenly_indented_pip_settings_are_separate_settings() {
    assert_eq!(index_url("[global]\n  timeout = 5\n  index_url = https://index.test/"), "https://index.test/");
}

#[test]
fn a_pip_setting_goes_on_over_lines_that_are_indented_further() {
    let settings = read_pip(&["[global]\nextra-index-url =\n    https://a.test/\n    https://b.test/"]).unwrap();
    assert_eq!(Vec::from_iter(settings["extra-index-url"].split_whitespace()), ["https://a.test/", "https://b.test/"]);
}

#[test]
fn a_semicolon_in_a_url_does_not_begin_a_comment() {
    assert_eq!(index_url("[global]\nindex-url = https://index.test/a;b#c"), "https://index.test/a;b#c");
}

#[test]
fn a_pip_file_from_notepad_is_read() {
    assert_eq!(index_url("\u{feff}[global]\r\nindex-url = https://index.test/\r\n"), "https://index.test/");
}

#[test]
fn the_install_section_overrides_the_global_one_of_a_later_file() {
    let settings = read_pip(&["[install]\nindex-url = https://a.test/", "[global]\nindex-url = https://b.test/"]);
    assert_eq!(settings.unwrap()["index-url"], "https://a.test/");
}

#[test]
fn the_sections_of_other_pip_commands_are_ignored() {
    assert!(read_pip(&["[download]\nindex-url = https://index.test/"]).unwrap().is_empty());
}

#[test]
fn a_malformed_pip_file_fails_the_build_with_its_name_and_line() {
    let error = read_pip(&["\n[global\nindex-url = https://index.test/"]).unwrap_err().to_string();
    assert!(error.contains("pip-0.conf") && error.contains("line 2"), "{error}");
}

#[test]
fn a_password_in_an_index_url_goes_to_the_gateway_and_not_the_sandbox() {
    let mut indexes = Indexes::default();
    assert_eq!(indexes.take_login("https://ann:p%40ss@index.test/simple"), "https://index.test/simple");
    assert_eq!(secrets(&indexes), ["p@ss"]);
}

#[test]
fn a_token_is_not_sent_over_plain_http() {
    let mut indexes = Indexes::default();
    indexes.take_login("http://ann:secret@index.test/simple");
    assert!(secrets(&indexes).is_empty());
    assert_eq!(indexes.warnings.len(), 1);
}

#[test]
fn an_npm_token_goes_to_the_gateway_and_not_the_sandbox() {
    let indexes = with_npmrc("@acme:registry=https://npm.test/\n//npm.test/:_authToken=\"Secret==\"\n");
    assert_eq!(indexes.npmrc, "@acme:registry=https://npm.test/\n");
    assert_eq!(secrets(&indexes), ["Secret=="]);
}

#[test]
fn later_versions_of_yarn_get_npms_registries() {
    let settings = with_npmrc("registry=https://me:pw@npm.test/\n@acme:registry=https://acme.test/npm/").yarn_settings;
    let scopes = json!({"acme": {"npmRegistryServer": "https://acme.test/npm"}});
    assert_eq!(settings, json!({"npmRegistryServer": "https://npm.test", "npmScopes": scopes}));
}
