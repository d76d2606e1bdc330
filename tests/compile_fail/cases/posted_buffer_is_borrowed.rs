use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let mut buffer = [0u8; 8];
    std::mem::forget(endpoint.post_recv(Match::tag(1).from(peer), &mut buffer[..]));
    Ok(())
}

fn main() {}
