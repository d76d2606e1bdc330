//! Writes OpenSHMEM's headers into the folder given.

fn main() -> std::io::Result<()> {
    doorbell_shmem_table::c::write_headers(std::env::args_os().nth(1).expect("a folder is given").as_ref())
}
