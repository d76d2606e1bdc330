use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let mut buffer = vec![0u8; 8];
    let _request = endpoint.post_send(peer, 1, buffer);
    buffer[0] = 1;
    Ok(())
}

fn main() {}
