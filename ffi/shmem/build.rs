//! Writes the entry points and the constants from the table that also gives the headers.

use doorbell_shmem_table::rust;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=glue.c");
    let folder = std::path::PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets it"));
    #[cfg(feature = "glue")]
    {
        doorbell_shmem_table::c::write_headers(&folder)?;
        cc::Build::new().file("glue.c").include(&folder).compile("glue");
    }
    std::fs::write(folder.join("constants.rs"), rust::constants())?;
    std::fs::write(folder.join("entries.rs"), rust::entries())
}
