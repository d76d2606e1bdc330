use doorbell::*;

fn misuse(endpoint: &mut Endpoint, peer: Peer) -> Result<(), Error> {
    let (buffer, region) = (endpoint.domain().alloc(8)?, endpoint.domain().region(8, Access::READ_WRITE)?);
    endpoint.send(peer, 1, &buffer)?;
    let _: &[u8] = &buffer;
    let _: &[u8] = &region[..];
    Ok(())
}

fn main() {}
