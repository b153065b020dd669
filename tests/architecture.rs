//! The rules that keep the source readable.

use std::fs;
use std::path::{Path, PathBuf};

/// Each module with those that it may import. All of them stand above it, so there is no cycle.
const LAYERS: [(&str, &[&str]); 11] = [
    ("sys", &[]),
    ("model", &[]),
    ("clock", &["model", "sys"]),
    ("report", &["model", "sys"]),
    ("pg", &["model", "sys"]),
    ("job", &["model", "sys", "clock"]),
    ("lock", &["model", "sys", "pg"]),
    ("control", &["model", "sys", "job"]),
    ("cli", &["model", "sys", "pg", "report"]),
    ("supervisor", &["model", "sys", "report", "job", "lock", "control"]),
    ("commands", &["model", "sys", "report", "pg", "job", "lock", "control", "cli", "supervisor"]),
];

/// Every file of a module, without its tests.
fn source(module: &str) -> Vec<(PathBuf, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut files, mut paths) =
        (Vec::new(), vec![root.join(module), root.join(format!("{module}.rs"))]);
    while let Some(path) = paths.pop() {
        if path.is_dir() && !path.ends_with("simulation") {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
        } else if !path.ends_with("tests.rs")
            && let Ok(text) = fs::read_to_string(&path)
        {
            files.push((path, text.split("#[cfg(test)]\nmod tests").next().unwrap().to_owned()));
        }
    }
    assert!(!files.is_empty(), "{module}");
    files
}

fn imports(text: &str) -> impl Iterator<Item = &str> {
    text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(list) => list.split('}').next().unwrap().split(", ").collect(),
        None => vec![rest.split(|c: char| !c.is_alphabetic()).next().unwrap()],
    })
}

#[track_caller]
fn assert_lacks(module: &str, words: &[&str]) {
    for (path, text) in source(module) {
        assert_eq!(words.iter().find(|word| text.contains(*word)), None, "{path:?}");
    }
}

#[test]
fn imports_point_one_way() {
    for (index, (module, allowed)) in LAYERS.iter().enumerate() {
        assert!(allowed.iter().all(|name| LAYERS[..index].iter().any(|(lower, _)| lower == name)));
        for (path, text) in source(module) {
            assert_eq!(
                imports(&text).find(|name| name != module && !allowed.contains(name)),
                None,
                "{path:?}"
            );
        }
    }
}

#[test]
fn the_machine_and_the_model_read_no_clock_and_only_report_prints() {
    for module in ["model", "supervisor/machine"] {
        assert_lacks(
            module,
            &["::now()", "::after(", ".elapsed()", ".has_passed()", "std::fs", "sys::kill"],
        );
    }
    for (_, text) in source("supervisor/machine") {
        assert!(imports(&text).all(|name| name == "model"));
    }
    for (module, _) in LAYERS.iter().filter(|(module, _)| *module != "report") {
        assert_lacks(module, &["println!", "print!", "stderr().write", "stdout()"]);
    }
}
