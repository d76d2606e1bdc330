//! The client side of job launchers: how a process learns its rank, and the addresses of the others.
//!
//! PMI-1 is spoken by `doorbell run`, Hydra, Flux and `srun --mpi=pmi2`, and PMIx by Open MPI's `mpirun` and
//! `srun --mpi=pmix`. A process that none of them has started is a job of one.

pub mod pmi;

use std::ffi::CString;
use std::io;
use std::os::fd::OwnedFd;

use doorbell_sys::pmix;

use crate::Error;

const KEY: &std::ffi::CStr = c"doorbell.card";

#[derive(Debug)]
enum Session {
    Alone,
    Pmi(pmi::Client),
    Pmix(Box<pmix::Client>),
}

/// This process's session with whatever started it.
#[derive(Debug)]
pub struct Launcher {
    session: Session,
    rank: u32,
    size: u32,
}

fn explain(cause: io::Error) -> Error {
    Error::system("talk to the launcher", &cause)
}

impl Launcher {
    /// Connects to the launcher that the environment names.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System), also if Slurm has started several tasks with no way to meet.
    pub fn connect() -> Result<Self, Error> {
        let launcher = Self::find().map_err(explain)?;
        if launcher.rank >= launcher.size {
            return Err(explain(io::Error::other(format!(
                "it gives rank {} of {}",
                launcher.rank, launcher.size
            ))));
        }
        Ok(launcher)
    }

    fn find() -> io::Result<Self> {
        let has_pmix = std::env::var_os("PMIX_RANK").is_some();
        if let Some((client, rank, size)) = pmi::Client::connect(has_pmix)? {
            Ok(Self { session: Session::Pmi(client), rank, size })
        } else if has_pmix {
            let client = pmix::Client::connect()?;
            Ok(Self { rank: client.rank(), size: client.size()?, session: Session::Pmix(client.into()) })
        } else if std::env::var("SLURM_STEP_NUM_TASKS").is_ok_and(|tasks| tasks != "1") {
            Err(io::Error::other(
                "srun has started several tasks without PMI: give it --mpi=pmi2 or --mpi=pmix",
            ))
        } else {
            Ok(Self { session: Session::Alone, rank: 0, size: 1 })
        }
    }

    /// This process's number.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of processes.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Publishes up to 400 bytes, and waits until every process has done so. A job can do this once.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System).
    pub fn exchange(&mut self, card: &[u8]) -> Result<(), Error> {
        let text = hex::encode(card);
        match &mut self.session {
            Session::Alone => Ok(()),
            Session::Pmi(client) => client.exchange(self.rank, &text),
            Session::Pmix(client) => {
                CString::new(text).map_err(Into::into).and_then(|text| client.exchange(KEY, &text))
            }
        }
        .map_err(explain)
    }

    /// What another process has published.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System).
    pub fn card(&mut self, rank: u32) -> Result<Vec<u8>, Error> {
        let text = match &mut self.session {
            Session::Alone => Err(io::Error::other("there is no other process")),
            Session::Pmi(client) => client.get(rank),
            Session::Pmix(client) => client.get(rank, KEY),
        };
        text.and_then(|text| hex::decode(text).map_err(io::Error::other)).map_err(explain)
    }

    /// A descriptor that becomes readable when the launcher has gone, if that is `doorbell run`. The others end all
    /// that they have started.
    ///
    /// # Errors
    /// [`ErrorKind::System`](crate::ErrorKind::System).
    pub fn lifeline(&self) -> Result<Option<OwnedFd>, Error> {
        if let Session::Pmi(client) = &self.session { client.lifeline().map_err(explain) } else { Ok(None) }
    }

    /// Asks for the job to be ended with this status. If that fails, the caller's exit has to tell.
    pub fn abort(self, status: i32) {
        _ = match self.session {
            Session::Alone => Ok(()),
            Session::Pmi(client) => client.abort(status),
            Session::Pmix(client) => client.abort(status),
        };
    }

    /// Says that this process's exit will be no accident. It may fail unnoticed, as when an MPI that shares
    /// the session has ended it.
    pub fn finish(self) {
        _ = match self.session {
            Session::Alone => Ok(()),
            Session::Pmi(client) => client.finalize(),
            Session::Pmix(client) => client.finalize(),
        };
    }
}
