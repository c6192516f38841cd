//! Tests of reading recipes.

use tempfile::TempDir;

use super::*;

/// Reads a recipe whose folder holds the file `tool` and the symbolic link `link`.
fn read(toml: &str) -> Result<Recipe, ConfigError> {
    let folder = TempDir::new().unwrap();
    std::fs::write(folder.path().join("tool"), "").unwrap();
    std::os::unix::fs::symlink("/etc", folder.path().join("link")).unwrap();
    Recipe::read(&Text::decode(toml.as_bytes(), "r.toml").unwrap(), folder.path())
}

#[test]
fn a_wrong_recipe_is_refused_at_its_line() {
    for (line, cause) in [
        ("image = 'a'", "one source"),
        ("env.user = 'root'", "move it above the first [table]"),
        ("pakages = []", "did you mean `packages`"),
        ("packages = ['git make']", "list each by itself"),
        ("packages = ['--force-yes']", "not a package's name"),
        ("workdir = 'app'", "an absolute path"),
        ("files.a = 'b'", "must be absolute"),
        ("files.'/a' = '../b'", "not beneath the recipe's folder"),
        ("files.'/a' = 'link/passwd'", "is a link"),
        ("files.'/a' = 'absent'", "cannot read absent"),
    ] {
        let message = read(&format!("from = 'base'\n{line}")).err().unwrap().0;
        assert!(message.starts_with("r.toml, line 2: ") && message.contains(cause), "{line}: {message}");
    }
}

#[test]
fn a_recipe_needs_a_base_image() {
    assert!(read("steps = ['true']").err().unwrap().0.contains("one source"));
}

#[test]
fn a_variable_can_extend_its_inherited_value() {
    let defaults = read("from = 'base'\nenv.PATH = '/mine:$PATH'").unwrap().defaults(&Defaults::default());
    assert!(defaults.env["PATH"].starts_with("/mine:/usr/local/sbin:"));
}

#[test]
fn packages_come_before_files_and_files_before_steps() {
    let recipe = read("from = 'base'\nsteps = ['true']\nfiles.'/bin/' = 'tool'\npackages = ['git']").unwrap();
    let [Step::Packages(_), Step::Files(files), Step::Shell(_)] = recipe.steps.as_slice() else {
        panic!("{:?}", recipe.steps)
    };
    assert_eq!(files[0].path, "/bin/tool");
}

#[test]
fn a_debian_system_takes_its_packages_without_a_step() {
    let recipe = read("debian = 'trixie'\npackages = ['git']").unwrap();
    assert!(matches!(recipe.source, BaseImage::Debian { suite, packages } if suite == "trixie" && packages == ["git"]));
    assert_eq!(recipe.steps, []);
}
