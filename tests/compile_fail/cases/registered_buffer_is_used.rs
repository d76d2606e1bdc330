use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let buffer = vec![0u8; 8];
    let _region = endpoint.domain().register(None, buffer, Access::READ_WRITE)?;
    endpoint.send(peer, 1, &buffer)?;
    Ok(())
}

fn main() {}
