//! The committed C header is the one that the source generates.

use std::path::Path;
use std::sync::LazyLock;

static GENERATED: LazyLock<String> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/ffi/mod.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    String::from_utf8(header).unwrap()
});

#[test]
fn the_committed_header_is_up_to_date() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("include/kvscope/c_api.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &*GENERATED).unwrap();
    }
    let committed = std::fs::read_to_string(&path).unwrap();
    assert!(
        committed == *GENERATED,
        "the header is out of date; run UPDATE_HEADER=1 cargo test --test header"
    );
}

#[test]
fn every_declaration_is_documented() {
    let lines: Vec<&str> = GENERATED.lines().collect();
    let declares =
        |line: &str| ["int ", "const char ", "typedef "].iter().any(|start| line.starts_with(start));
    let declarations: Vec<_> = lines.windows(2).filter(|pair| declares(pair[1])).collect();
    assert!(declarations.len() > 80);
    for pair in declarations {
        assert!(pair[0].ends_with("*/"), "undocumented: {}", pair[1]);
    }
}
