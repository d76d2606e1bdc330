//! The committed header is what cbindgen makes of the source, and its numbers are the engine's.

use std::path::Path;

use doorbell::{AtomicOp, ErrorKind};

const HEADER: &str = include_str!("../include/doorbell.h");

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let mut header = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(root.join("src/lib.rs"))
        .generate()
        .unwrap()
        .write(&mut header);
    let header = String::from_utf8(header).unwrap();
    if std::env::var_os("UPDATE_HEADER").is_some() {
        return std::fs::write(root.join("include/doorbell.h"), header).unwrap();
    }
    assert!(header == HEADER, "run `make header`");
}

/// `PeerLost` becomes `PEER_LOST`.
fn constant(variant: impl std::fmt::Debug) -> String {
    let words = format!("{variant:?}")
        .chars()
        .flat_map(|c| c.is_uppercase().then_some('_').into_iter().chain([c]))
        .collect::<String>();
    words[1..].to_uppercase()
}

#[test]
fn every_error_and_operation_has_its_number() {
    for kind in (1..=u8::MAX).filter_map(ErrorKind::from_code) {
        assert!(HEADER.contains(&format!(" DOORBELL_{} = {},", constant(kind), kind as u8)), "{kind:?}");
    }
    for op in (0..=u8::MAX).filter_map(AtomicOp::from_code) {
        assert!(HEADER.contains(&format!(" DOORBELL_ATOMIC_{} = {},", constant(op), op as u8)), "{op:?}");
    }
}
