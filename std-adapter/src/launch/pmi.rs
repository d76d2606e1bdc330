//! PMI-1: lines of `key=value` words over a socket, each request followed by its reply.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use doorbell_sys::{PeerOf, process};

/// How the names of the key spaces of `doorbell run` begin.
pub const OWN_SPACE: &str = "doorbell-";

/// The longest line that is read.
const MAX_LINE: usize = 4096;

const INIT_PATIENCE: Duration = Duration::from_secs(60);

/// How long a launcher gets to act on an abort, before our own exit tells it another story.
const ABORT_PATIENCE: Duration = Duration::from_secs(2);

/// A request or a reply.
#[derive(Debug)]
pub struct Line(String);

impl Line {
    /// The next line, or `None` if the other side has hung up.
    ///
    /// # Errors
    /// If reading fails, or the line is too long or not text.
    pub fn read(from: &mut impl BufRead) -> io::Result<Option<Self>> {
        let mut line = String::new();
        match from.take(MAX_LINE as u64).read_line(&mut line)? {
            _ if line.ends_with('\n') => Ok(Some(Self(line))),
            MAX_LINE => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("a line is longer than {MAX_LINE} bytes"),
            )),
            _ => Ok(None),
        }
    }

    /// The value of the first word with this key.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(key)?.strip_prefix('='))
    }

    fn required(&self, key: &str) -> io::Result<&str> {
        self.get(key).ok_or_else(|| io::Error::other(format!("its reply has no {key}")))
    }
}

fn number<T: std::str::FromStr>(name: &str, text: &str) -> io::Result<T> {
    text.parse().map_err(|_| io::Error::other(format!("{name} is {text:?}, which is not a number")))
}

fn variable<T: std::str::FromStr>(name: &str) -> io::Result<T> {
    number(name, &std::env::var(name).unwrap_or_default())
}

#[derive(Debug)]
pub(super) struct Client {
    /// Any stream socket. Writing to this type raises no `SIGPIPE`.
    socket: BufReader<UnixStream>,
    space: String,
}

impl Client {
    /// The session that the environment offers, with our rank and the job's size.
    pub(super) fn connect(has_other_launcher: bool) -> io::Result<Option<(Self, u32, u32)>> {
        let over = |socket: OwnedFd| Self { socket: BufReader::new(socket.into()), space: String::new() };
        let (mut client, rank, size);
        if std::env::var_os("PMI_FD").is_some() {
            // An MPI in this process closes the original when it is done.
            client = match process::take_over_socket(variable("PMI_FD")?) {
                Ok(socket) => over(socket),
                // The variable is left over from whatever started our launcher.
                Err(_) if has_other_launcher => return Ok(None),
                Err(cause) => return Err(io::Error::other(format!("PMI_FD is not open: {cause}"))),
            };
            (rank, size) = (variable("PMI_RANK")?, variable("PMI_SIZE")?);
        } else if let Ok(address) = std::env::var("PMI_PORT") {
            client = over(TcpStream::connect(address)?.into());
            client.ask(&format!("cmd=initack pmiid={}", variable::<u32>("PMI_ID")?), "initack")?;
            let mut setting = |key| number(key, client.expect("set")?.required(key)?);
            (size, rank, _) = (setting("size")?, setting("rank")?, setting("debug")?);
        } else {
            return Ok(None);
        }
        client.greet(INIT_PATIENCE)?;
        client.space = client.ask("cmd=get_my_kvsname", "my_kvsname")?.required("kvsname")?.into();
        Ok(Some((client, rank, size)))
    }

    /// Slurm answers this once for each process, and ignores it the second time.
    fn greet(&mut self, patience: Duration) -> io::Result<()> {
        self.socket.get_ref().set_read_timeout(Some(patience))?;
        match self.ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init") {
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => Err(io::Error::other(
                "it does not answer: under Slurm, a program that also uses MPI needs --mpi=pmix",
            )),
            reply => reply.and_then(|_| self.socket.get_ref().set_read_timeout(None)),
        }
    }

    /// Slurm reads a request with one call, so it is written with one.
    fn tell(&mut self, request: &str) -> io::Result<()> {
        self.socket.get_mut().write_all(format!("{request}\n").as_bytes())
    }

    fn expect(&mut self, command: &str) -> io::Result<Line> {
        let line = Line::read(&mut self.socket)?.ok_or_else(|| io::Error::other("it has hung up"))?;
        // A reply can hold an address, so it is not quoted whole.
        match (line.required("cmd")?, line.get("rc").unwrap_or("0")) {
            (sent, _) if sent != command => {
                Err(io::Error::other(format!("it sent {sent:?} in place of {command}")))
            }
            (_, "0") => Ok(line),
            (_, code) => Err(io::Error::other(format!(
                "its {command} has the code {code:?}: {:?}",
                line.get("msg").unwrap_or("")
            ))),
        }
    }

    fn ask(&mut self, request: &str, reply: &str) -> io::Result<Line> {
        self.tell(request).and_then(|()| self.expect(reply))
    }

    pub(super) fn exchange(&mut self, rank: u32, text: &str) -> io::Result<()> {
        self.ask(&format!("cmd=put kvsname={} key=doorbell-{rank} value={text}", self.space), "put_result")?;
        self.ask("cmd=barrier_in", "barrier_out").map(drop)
    }

    pub(super) fn get(&mut self, rank: u32) -> io::Result<String> {
        let reply = self.ask(&format!("cmd=get kvsname={} key=doorbell-{rank}", self.space), "get_result")?;
        reply.required("value").map(Into::into)
    }

    /// An MPI shuts the socket down when it is done, so that tells nothing.
    pub(super) fn lifeline(&self) -> io::Result<Option<OwnedFd>> {
        if self.space.starts_with(OWN_SPACE) {
            PeerOf(self.socket.get_ref().as_fd()).process()
        } else {
            Ok(None)
        }
    }

    pub(super) fn abort(mut self, status: i32) -> io::Result<()> {
        self.tell(&format!("cmd=abort exitcode={status}"))?;
        self.socket.get_ref().set_read_timeout(Some(ABORT_PATIENCE))?;
        self.socket.fill_buf().map(drop)
    }

    pub(super) fn finalize(mut self) -> io::Result<()> {
        self.ask("cmd=finalize", "finalize_ack").map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a `get` makes of a reply.
    fn get(reply: &[u8]) -> Result<String, String> {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        theirs.write_all(reply).and_then(|()| theirs.shutdown(std::net::Shutdown::Write)).unwrap();
        Client { socket: BufReader::new(ours), space: "job".into() }.get(1).map_err(|error| error.to_string())
    }

    #[test]
    fn words_may_be_reordered_added_or_left_out() {
        for reply in
            ["cmd=get_result rc=0 msg=success value=ab\n", "values=1 value=ab  found=TRUE cmd=get_result\r\n"]
        {
            assert_eq!(get(reply.as_bytes()).as_deref(), Ok("ab"));
        }
    }

    #[test]
    fn a_launcher_that_ignores_the_greeting_is_given_up() {
        let (ours, _theirs) = UnixStream::pair().unwrap();
        let silence =
            Client { socket: BufReader::new(ours), space: String::new() }.greet(Duration::from_millis(1));
        assert!(silence.unwrap_err().to_string().ends_with("needs --mpi=pmix"));
    }

    #[test]
    fn a_bad_reply_is_named_and_its_value_is_not() {
        for (reply, message) in [
            (
                "cmd=get_result rc=-1 msg=no_key value=secret\n",
                r#"its get_result has the code "-1": "no_key""#,
            ),
            ("cmd=barrier_out value=secret\n", r#"it sent "barrier_out" in place of get_result"#),
            ("cmd=get_result rc=0\n", "its reply has no value"),
            ("\n", "its reply has no cmd"),
            ("cmd=get_result value=a", "it has hung up"),
            (&"x".repeat(10_000), "a line is longer than 4096 bytes"),
        ] {
            assert_eq!(get(reply.as_bytes()).unwrap_err(), message);
        }
    }
}
