use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let request = endpoint.post_send(peer, 1, vec![0u8; 8]);
    endpoint.wait(request)?;
    endpoint.wait(request)?;
    Ok(())
}

fn main() {}
