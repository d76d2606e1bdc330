use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let _request = endpoint.post_recv(Match::tag(1).from(peer), [0u8; 8]);
    Ok(())
}

fn main() {}
