//! Two processes play ping-pong. The first starts the second, and tells it its address.

use doorbell::{Endpoint, Match};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut endpoint = Endpoint::new()?;
    let mut ball = [0u64];

    if let Ok(address) = std::env::var("PING_ADDRESS") {
        let ping = endpoint.add_peer(&address.parse()?)?;
        while ball[0] < 1000 {
            endpoint.send(ping, 7, &ball)?;
            endpoint.recv(Match::tag(7).from(ping), &mut ball)?;
        }
        return Ok(());
    }

    let address = endpoint.address().expose_hex().to_string();
    let mut pong =
        std::process::Command::new(std::env::current_exe()?).env("PING_ADDRESS", address).spawn()?;
    while ball[0] < 1000 {
        let peer = endpoint.recv(7, &mut ball)?.peer;
        ball[0] += 1;
        endpoint.send(peer, 7, &ball)?;
    }
    println!("{} round trips, and the other process ended with {}", ball[0], pong.wait()?);
    Ok(())
}
