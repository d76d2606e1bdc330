use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let mut flags = [false; 8];
    endpoint.recv(Match::tag(1).from(peer), &mut flags)?;
    Ok(())
}

fn main() {}
