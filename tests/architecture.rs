//! Each module of the crate may use only those below it.

use std::fs;
use std::path::Path;

/// From the bottom up. Modules on one level do not know each other.
const LEVELS: &[&[&str]] = &[
    &["base"],
    &["backend"],
    DEVICES,
    &["plan"],
    &["storage"],
    &["tensor"],
    &["ops"],
    &["autograd", "optim", "graph", "replay"],
    &["program"],
];

const DEVICES: &[&str] = &["cpu", "cuda"];
/// These must work alike on every device.
const DEVICE_BLIND: &[&str] = &["tensor", "ops"];

fn level(module: &str) -> usize {
    let found = LEVELS.iter().position(|modules| modules.contains(&module));
    found.unwrap_or_else(|| panic!("`{module}` has no place among the levels"))
}

fn check(module: &str, path: &Path) {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().for_each(|entry| check(module, &entry.unwrap().path()));
    }
    let text = fs::read_to_string(path).unwrap();
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    for rest in code.flat_map(|line| line.split("crate::").skip(1)) {
        let used = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
        assert!(used == module || level(used) < level(module), "{} uses {used}", path.display());
        assert!(
            !(DEVICE_BLIND.contains(&module) && DEVICES.contains(&used)),
            "{} names {used}; go through `storage`",
            path.display()
        );
    }
}

#[test]
fn dependencies_run_one_way() {
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("rust/src")).unwrap() {
        let path = entry.unwrap().path();
        match path.file_stem().unwrap().to_str().unwrap() {
            "lib" => {}
            module => check(module, &path),
        }
    }
}
